"""The `serve` command: binds the port, loads and warms up the models, and serves until a signal arrives."""

import contextlib
import ipaddress
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from easylaunch.errors import UsageError
from easylaunch.generation.loading import load_generator
from easylaunch.generation.model_ref import ModelRef
from easylaunch.reporting.log import Log

KEY_VARIABLE = "EASYLAUNCH_API_KEY"
_DRAIN_SECONDS = 600


class Limits(NamedTuple):
    slots: int
    queue: int
    body: int


@contextlib.contextmanager
def _explaining_port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Port {port} of {host} cannot be used: {reason}. Give another --port or --host.") from None


def _bound(host: str, port: int) -> socket.socket:
    """Binds a socket without listening, so clients are refused, not kept waiting, until the models are ready."""
    with _explaining_port_errors(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def serve(model_refs: Mapping[str, ModelRef], host: str, port: int, limits: Limits) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    debug = any(model_ref.resolved.config.debug for model_ref in model_refs.values())
    with Log(debug=debug) as log, _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not key and not ipaddress.ip_address(address).is_loopback:
            log.warning(f"Anyone who reaches {address} can use the models. Set {KEY_VARIABLE} to ask for a key.")
        import jax
        import uvicorn

        from easylaunch.build.compiling import persistent_cache
        from easylaunch.distributed.backend import start_backend
        from easylaunch.serving.app import create_app
        from easylaunch.serving.metrics import Metrics
        from easylaunch.serving.worker import Worker

        start_backend()
        with persistent_cache():
            generators = {name: load_generator(model_ref, log) for name, model_ref in model_refs.items()}
            metrics = Metrics()
            for name, generator in generators.items():
                log.info(f"Compiling {name} for {limits.slots} replies at once, in a context of {generator.context:,}.")
                generator.warm_up(limits.slots)

        def count_compile(event: str, *_: Any, **__: Any) -> None:
            if event.endswith("backend_compile_duration"):
                metrics.compiles.inc()

        jax.monitoring.register_event_duration_secs_listener(count_compile)
        with contextlib.closing(Worker(generators, limits.slots, limits.queue, metrics, log)) as worker:
            app = create_app(generators, worker, metrics, key, limits.body)
            quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
            config = uvicorn.Config(app, ws="none", lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS, **quiet)
            server = uvicorn.Server(config)
            # uvicorn finishes the requests in flight, and then passes the signal on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            with _explaining_port_errors(host, port):  # Another server may have taken the port while the models loaded.
                listener.listen()
            url_host = f"[{address}]" if ":" in address else address
            print(f"http://{url_host}:{port}/v1", flush=True)
            server.run([listener])

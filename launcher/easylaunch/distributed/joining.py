"""Starts `jax.distributed` so that a signal can interrupt the wait, and a timeout raises instead of aborting."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from easylaunch.config.units import seconds
from easylaunch.distributed.backend import jax_settings
from easylaunch.distributed.loopback import loopback_host
from easylaunch.distributed.membership import Membership
from easylaunch.distributed.settings import Distributed
from easylaunch.errors import ConfigError, RendezvousError

_MARGIN = 30
"""JAX's own time-outs abort the process, so they come this many seconds after ours."""


def joined_state() -> Any:
    """JAX's distributed state, or None if this process has not joined a job."""
    if "jax" not in sys.modules or not sys.modules["jax"].distributed.is_initialized():
        return None
    from jax._src.distributed import global_state  # Its key-value store has no public name; Orbax uses it so too.

    return global_state


def is_first_process() -> bool:
    state = joined_state()
    return state is None or not state.process_id


@contextlib.contextmanager
def without_grpc_proxy() -> Iterator[None]:
    """Stops gRPC from sending the connections between hosts through https_proxy, which is meant for the internet.

    gRPC reads the proxy variables when it connects. An empty grpc_proxy overrides the others, and affects only gRPC.
    """
    previous = os.environ.get("grpc_proxy")  # noqa: SIM112  gRPC reads only the lower case.
    os.environ.update(grpc_proxy="")
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop("grpc_proxy", None)
        else:
            os.environ.update(grpc_proxy=previous)


def join(member: Membership, settings: Distributed, report: Callable[[str], None], stuck: threading.Event) -> None:
    """Joins the job through `jax.distributed.initialize`.

    `stuck` is set while JAX waits for the other processes, during which this process cannot exit normally.
    """
    import jax

    limit = seconds(settings.start_timeout)
    deadline = time.monotonic() + limit
    host, _, port = (member.coordinator or "").rpartition(":")
    advice = "Check that every process has started and can reach it, or raise distributed.start_timeout."
    timeout_error = RendezvousError(
        f"Not all processes have met at {member.coordinator or 'worker 0'} in {limit:g} s. {advice}"
    )
    if member.count:
        report(f"Process {member.index} of {member.count} ({member.source}) meets the others at {member.coordinator}.")
    while member.index and not _listens(host.strip("[]"), int(port)):
        if time.monotonic() > deadline:
            raise timeout_error
        time.sleep(0.2)
    if member.index == 0:
        _check_free(host, int(port))
    joined: Future[None] = Future()

    def initialize() -> None:
        try:
            jax.distributed.initialize(
                member.coordinator,
                member.count,
                member.index,
                member.devices or settings.local_device_ids or None,
                cluster_detection_method="deactivate" if member.count else None,
                initialization_timeout=int(limit) + _MARGIN,
                heartbeat_timeout_seconds=int(seconds(settings.heartbeat_timeout)) + _MARGIN,
                shutdown_timeout_seconds=86400,
                coordinator_bind_address=member.coordinator if loopback_host(member.coordinator) else None,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    stuck.set()
    # JAX's own handler would swallow SIGTERM, and its warning about proxies does not apply.
    with without_grpc_proxy(), jax_settings({"jax_enable_preemption_service": False, "jax_check_proxy_envs": False}):
        thread = threading.Thread(target=initialize, name="joining", daemon=True)
        thread.start()
        thread.join(max(deadline - time.monotonic(), 5))
    if not joined.done():
        raise timeout_error
    stuck.clear()
    if error := joined.exception():
        fault = f"The processes cannot be joined ({str(error).splitlines()[0]})"
        if isinstance(error, jax.errors.JaxRuntimeError):  # As when the coordinator is an earlier attempt's.
            raise RendezvousError(f"{fault} Start them all again.") from error
        remedy = (
            "A recipe may use JAX only inside `create`." if "before any JAX" in str(error) else "Set distributed.*."
        )
        raise ConfigError(f"{fault} {remedy}") from error


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=2) as connection:
        # A socket can connect to itself, if it is assigned the port that it calls.
        return bool(connection.getsockname() != connection.getpeername())
    return False


def _check_free(host: str, port: int) -> None:
    """Checks that the port is free. Otherwise gRPC would share it with another job, and get some of its processes."""
    try:
        socket.create_server((host if host.startswith("127.") or host == "localhost" else "", port)).close()
    except OSError as error:
        fault = f"Process 0 cannot listen on port {port}: {error.strerror.split(' (')[0] if error.strerror else error}"
        raise ConfigError(f"{fault}. Give distributed.coordinator another port.") from None

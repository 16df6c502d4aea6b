"""The one thread that uses the devices. It steps the models in turn, since two at once could deadlock a mesh."""

import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from easylaunch.errors import Error
from easylaunch.generation.engine import Request
from easylaunch.generation.generator import Generator, explaining_memory
from easylaunch.generation.text import ReplyToken
from easylaunch.reporting.log import Log
from easylaunch.serving.metrics import Metrics

Deliver = Callable[[int, ReplyToken | Error], None]


@dataclass
class _PendingRequest:
    deliver: Deliver
    choice: int
    submitted_at: float
    has_first_token: bool = False


@dataclass
class _ModelQueue:
    generator: Generator
    requests: dict[Request, _PendingRequest] = field(default_factory=dict)
    """The unfinished requests that clients still want. The engine is synced with them before each step."""
    running: int = 0


class Worker:
    def __init__(self, generators: Mapping[str, Generator], slots: int, queue: int, metrics: Metrics, log: Log) -> None:
        self.slots = slots
        self.capacity = slots + queue
        self._metrics = metrics
        self._log = log
        self._queues = {name: _ModelQueue(generator) for name, generator in generators.items()}
        self._changed = threading.Condition()
        self._closed = False
        for name, model in self._queues.items():
            metrics.slots.labels(name).set(slots)
            metrics.running.labels(name).set_function(lambda model=model: model.running)  # type: ignore[misc]
            metrics.waiting.labels(name).set_function(lambda model=model: max(len(model.requests) - model.running, 0))  # type: ignore[misc]
        self._thread = threading.Thread(target=self._work, name="generation", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def has_room(self, name: str, count: int) -> bool:
        return len(self._queues[name].requests) + count <= self.capacity

    def submit(self, name: str, requests: Sequence[Request], deliver: Deliver) -> None:
        """Queues requests. The worker's thread calls `deliver(index, token)` with each one's tokens or its error."""
        with self._changed:
            now = time.monotonic()
            self._queues[name].requests |= {
                one: _PendingRequest(deliver, index, now) for index, one in enumerate(requests)
            }
            self._changed.notify()

    def cancel(self, name: str, requests: Sequence[Request]) -> None:
        with self._changed:
            for request in requests:
                if self._queues[name].requests.pop(request, None):
                    self._metrics.replies.labels(name, "cancelled").inc()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        def busy() -> list[str]:
            return [name for name, model in self._queues.items() if model.requests or model.running]

        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or busy())
                if self._closed:
                    return
            for name in busy():
                for request, token in self._step(self._queues[name]):
                    self._deliver(name, request, token)

    def _step(self, model: _ModelQueue) -> list[tuple[Request, ReplyToken | Error]]:
        with self._changed:
            wanted = dict.fromkeys(model.requests)
        engine = None
        try:
            engine = model.generator.engine(self.slots)
            engine.remove(engine.running.keys() - wanted)
            engine.waiting.clear()
            engine.waiting += (one for one in wanted if one not in engine.running)
            model.running = min(len(wanted), self.slots)
            with explaining_memory():
                results = engine.step()
            model.running = len(engine.running)
        except Exception as error:
            self._log.error(f"A step failed, and with it the replies in progress:\n{traceback.format_exc()}")
            untouched = set(engine.waiting if engine else ())
            model.generator.reset()
            model.running = 0
            fault = error if isinstance(error, Error) else Error("The model failed. See its log.")
            # Requests that were still waiting get another try, unless no request had started.
            failed = (wanted.keys() - untouched) or wanted
            results = [(request, fault) for request in failed]
        return results

    def _deliver(self, name: str, request: Request, token: ReplyToken | Error) -> None:
        requests = self._queues[name].requests
        metrics = self._metrics
        finish_reason = "error" if isinstance(token, Error) else token.finish_reason
        with self._changed:
            pending = requests.pop(request, None) if finish_reason else requests.get(request)
        if pending is None:  # The client has cancelled it.
            return
        if isinstance(token, ReplyToken):
            metrics.completion_tokens.labels(name).inc()
            if not pending.has_first_token:
                pending.has_first_token = True
                metrics.prompt_tokens.labels(name).inc(request.prompt_tokens)
                metrics.first_token.labels(name).observe(time.monotonic() - pending.submitted_at)
        if finish_reason:
            metrics.replies.labels(name, finish_reason).inc()
            metrics.duration.labels(name).observe(time.monotonic() - pending.submitted_at)
        pending.deliver(pending.choice, token)

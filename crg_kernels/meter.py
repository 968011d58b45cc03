"""Phase timing and counters, which do nothing unless a profile is being taken."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_active: ContextVar["Meter | None"] = ContextVar("crg_meter", default=None)
# It is told of each token when that is chosen, which may be long before a reviewer lets it be streamed.
token_listener: ContextVar[Callable[[], None] | None] = ContextVar("crg_token_listener", default=None)


class Meter:
    """Collects the phases that run in this thread. Time in a nested phase counts for the inner one only."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self.spans: list[tuple[str, float, float]] = []
        self._device = device
        self._open: list[str] = []

    @contextmanager
    def recording(self) -> Iterator["Meter"]:
        token = _active.set(self)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # Keeps a CUDA backward in this thread.
                yield self
        finally:
            _active.reset(token)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = now(self._device)
        self._open.append(name)
        try:
            yield
        finally:
            end = now(self._device)
            self.spans.append((self._open.pop(), start, end))
            self.seconds[name] += end - start
            if self._open:
                self.seconds[self._open[-1]] -= end - start


def now(device: torch.device) -> float:
    """The time once the device is idle."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_recording() -> bool:
    return _active.get() is not None


def phase(name: str) -> AbstractContextManager[None]:
    meter = _active.get()
    return nullcontext() if meter is None else meter.phase(name)


def count_token(changed: bool) -> None:
    count(tokens=1, changed=changed)
    if listener := token_listener.get():
        listener()


def count(**amounts: float) -> None:
    if (meter := _active.get()) is not None:
        meter.counts.update(amounts)

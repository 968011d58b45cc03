"""CUDA graph capture."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_capturing = threading.Lock()  # CUDA allows a process one capture at a time.


class _StreamAndPool:
    """The allocator reuses a pool's blocks only on the stream that they were taken on."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.first_graph: torch.cuda.CUDAGraph | None = None  # A pool lives as long as one of its graphs.


# They are never dropped, because the allocator cannot free a dead pool while a capture needs its memory.
_unused: dict[torch.device, list[_StreamAndPool]] = defaultdict(list)


class GraphMemory:
    """The temporary memory of some graphs, which must never run at the same time."""

    def __init__(self) -> None:
        self._held: _StreamAndPool | None = None

    def on(self, device: torch.device) -> _StreamAndPool:
        if self._held is None:
            self._held = _unused[device].pop() if _unused[device] else _StreamAndPool()
            weakref.finalize(self, _unused[device].append, self._held)
        return self._held


class CudaGraph:
    """A region captured once on `device`; calling it replays the region on the current stream."""

    def __init__(
        self, region: Callable[[], None], device: torch.device, memory: GraphMemory | None = None
    ) -> None:
        self._device, self._memory = device, memory or GraphMemory()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            # Triton compiles and cuBLAS starts up on first use, which a capture forbids. This does not run
            # on the capture stream, so that cuBLAS takes that stream's workspace from the graphs' own pool.
            region()
            with _capturing, _without_collection():
                held = self._memory.on(device)
                # torch.cuda.graph would also synchronise the device and empty the allocator's cache.
                with torch.cuda.stream(held.stream):
                    pool = held.first_graph.pool() if held.first_graph else None
                    self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                    try:
                        region()
                    finally:
                        self._graph.capture_end()
                held.first_graph = held.first_graph or self._graph

    def __call__(self) -> None:
        self._graph.replay()  # It selects its own device.


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another graph would abort the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()

"""CUDA graph capture."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_capturing = threading.Lock()  # CUDA allows a process one capture at a time.


class CudaGraph:
    """A region captured once on `device`; calling it replays the region on the current stream.

    Graphs that share their temporary memory must never run at once.
    """

    def __init__(self, region: Callable[[], None], device: torch.device, shares_memory_with: object) -> None:
        self._device = device
        self._graph = torch.cuda.CUDAGraph()
        pool = shares_memory_with._graph.pool() if isinstance(shares_memory_with, CudaGraph) else None
        with _capturing, torch.cuda.device(device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                region()  # Triton compiles and cuBLAS starts up on first use, which a capture forbids.
                # torch.cuda.graph would also synchronise the device and empty the allocator's cache.
                with _undisturbed():
                    self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                    try:
                        region()
                    finally:
                        self._graph.capture_end()
            torch.cuda.current_stream().wait_stream(side)

    def __call__(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()


@contextmanager
def _undisturbed() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # Freeing another graph would abort the capture.
    # cuBLAS then takes its workspace from the graph's own memory, where nothing else can free or use it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()

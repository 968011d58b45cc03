"""CUDA graph capture."""

import threading
from collections.abc import Callable

import torch

_capturing = threading.Lock()  # CUDA allows a process one capture at a time.


class CudaGraph:
    """A region captured once on `device`; calling it replays the region on the current stream."""

    def __init__(self, region: Callable[[], None], device: torch.device) -> None:
        self._device = device
        self._graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                region()  # Triton compiles and cuBLAS allocates on first use, which a capture forbids.
                # torch.cuda.graph would also synchronise the device and empty the allocator's cache.
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    region()
                finally:
                    self._graph.capture_end()
            torch.cuda.current_stream().wait_stream(side)

    def __call__(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()

"""What all of the Triton backend's launches share."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.ops.calls import Region, make_calls, recorded
from crg_kernels.ops.contract import Kernels
from crg_kernels.ops.graphs import GraphMemory
from crg_kernels.ops.triton.folding import folded

# Left to itself, ptxas spills a few values to make room for programs that we never launch.
ALL_REGISTERS = {} if torch.version.hip else {"maxnreg": 255}


class Card(NamedTuple):
    """What the choice of tiles depends on."""

    processors: int
    shared_bytes: int  # Of one multiprocessor.
    capability: int

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """Triton does not use those of sm_75, and in fp32 they would mean TF32."""
        return self.capability >= 80 and dtype.itemsize == 2


_INTERPRETER = Card(processors=2, shared_bytes=228 * 1024, capability=90)


@cache
def _cuda_card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(
        found.multi_processor_count, found.shared_memory_per_multiprocessor, 10 * found.major + found.minor
    )


class Launcher(Kernels):
    def card(self, device: torch.device) -> Card:
        return _cuda_card(device) if device.type == "cuda" else _INTERPRETER

    def capture(
        self, region: Region, device: torch.device, memory: GraphMemory | None = None
    ) -> Callable[[], None]:
        return super().capture(_folded(region), device, memory)

    def compile(self, regions: Iterable[Region], device: torch.device) -> None:
        if device.type != "cuda":
            return
        compiling: Any = copy.copy(self)
        compiling.launch = lambda kernel, grid, device, *args, **meta: kernel.warmup(*args, grid=grid, **meta)

        def compile_in_parallel() -> None:
            with torch.cuda.device(device), ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
                for region in regions:
                    _folded(region)(compiling)

        copy_context().run(compile_in_parallel)  # After an error, Triton would stay in that mode.

    def launch(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **meta: Any
    ) -> None:
        """Run `kernel` on the current stream of `device`, which need not be the current device."""
        if all(grid):
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                kernel[grid](*args, **meta)


def _folded(region: Region) -> Region:
    return partial(make_calls, list(folded(recorded(region))))


def view(x: Tensor) -> tuple[Any, ...]:
    """`x` and its leading strides."""
    if x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
        raise InputError(f"The last dimension must be contiguous; got strides {x.stride()}.")
    # A dimension of size 1 may have any stride, and an odd one would cost the kernel its vector loads.
    return x, *(stride if size > 1 else 0 for size, stride in zip(x.shape[:-1], x.stride(), strict=False))


def optional_view(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else view(x)

"""What this machine is, and what its memory can do."""

import ctypes
import gc
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from crg_kernels.meter import now
from crg_kernels.ops import kernels


def describe(device: torch.device) -> dict[str, str | int]:
    """The hardware and versions that a figure belongs to."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    if device.type == "cpu" and sys.platform == "linux":
        name = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), name)
    found = (next(iter(metadata.distributions(name=x)), None) for x in ("torch", "triton", "transformers"))
    versions = {package.name: package.version for package in found if package}
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **versions,
    }


def memory_bandwidth(device: torch.device, size: int = 1 << 29) -> float:
    """Bytes a second at best: of reading `size` bytes on a CPU, and of copying them on an accelerator."""
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    ways: list[Callable[[], object]]
    if device.type == "cpu":  # torch.sum does not always fill the bus, so our own matmul tries too.
        matrix, fastest = source.view(-1, 1024), kernels("auto", device, source.dtype)
        moves, ways = (
            1,
            [source.sum, partial(fastest.linear, matrix[:1], matrix, source.new_empty(1, len(matrix)))],
        )
    else:
        target = torch.empty_like(source)
        moves, ways = 2 * 8, [lambda: [target.copy_(source) for _ in range(8)][-1]]
    best = torch.inf
    for way in ways * 5:
        start = now(device)
        way()
        best = min(best, now(device) - start)
    return moves * size / best


def peak_memory(run: Callable[[], object], device: torch.device) -> int | None:
    """The most bytes in use during `run`: allocated on CUDA, or resident in this process on Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        run()
        return None
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise what an earlier run freed would count against this one.
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

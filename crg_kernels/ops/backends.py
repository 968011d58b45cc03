"""Which backend runs on a device, and why."""

import warnings
from functools import cache
from typing import Literal, NamedTuple, get_args

import torch

from crg_kernels.errors import BackendError, CRGWarning, InputError
from crg_kernels.ops import selfcheck
from crg_kernels.ops.contract import Kernels

Backend = Literal["auto", "triton", "cpu", "torch"]

_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_REMEDY = {
    "cpu": "Install a C++17 compiler (GCC or Clang) and reinstall crg_kernels.",
    "triton": "Triton 3.6 or newer and a C compiler must be installed.",
}
_warned: set[tuple[str, torch.device]] = set()


class Choice(NamedTuple):
    """The kernels that `backend="auto"` uses, and the reason."""

    kernels: Kernels
    reason: str
    fell_back: bool = False


@cache
def kernels(backend: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    """The kernels for tensors of this device and dtype. A named backend runs or raises BackendError."""
    if backend not in get_args(Backend):
        raise InputError(f"backend must be one of {get_args(Backend)}, not {backend!r}.")
    if backend != "auto":
        try:
            return _load(backend, device, dtype)
        except BackendError as error:
            raise BackendError(f"backend={backend!r} cannot run: {error} Or use backend='auto'.") from error
    choice = choose(device, dtype)
    if choice.fell_back and (choice.reason, device) not in _warned:
        _warned.add((choice.reason, device))
        warnings.warn(f"CRG runs on the slower torch backend: {choice.reason}", CRGWarning, stacklevel=2)
    return choice.kernels


@cache
def choose(device: torch.device, dtype: torch.dtype) -> Choice:
    """The fastest backend that loads here and agrees with torch on a small input."""
    name = _FASTEST.get(device.type)
    if name is None or dtype not in _DTYPES:
        return Choice(Kernels(), f"there are no fused kernels for {dtype} on {device.type}.")
    try:
        candidate = _load(name, device, dtype)
        selfcheck.check(candidate, device, dtype)
    except Exception as error:  # A driver or compiler can fail in any way.
        return Choice(Kernels(), f"the {name} backend failed on {device}: {error}", fell_back=True)
    return Choice(candidate, f"its kernels agree with torch on {device}.")


def _load(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    if name == "torch":
        return Kernels()
    if dtype not in _DTYPES:
        raise BackendError(f"it takes fp32, fp16 or bf16, not {dtype}.")
    try:
        if name == "cpu":
            from crg_kernels.ops.cpu import CpuKernels

            loaded: Kernels = CpuKernels()
            runs_here = device.type == "cpu"
        else:
            from crg_kernels.ops.triton import INTERPRETED, TritonKernels

            loaded = TritonKernels()
            runs_here = device.type == "cuda" or (INTERPRETED and device.type == "cpu")
    except ImportError as error:
        raise BackendError(f"it is not installed ({error}). {_REMEDY[name]}") from error
    if not runs_here:
        raise BackendError(f"it does not run on {device}. Move the model.")
    return loaded

"""A region as the list of kernel calls that it makes."""

from collections.abc import Callable, Iterable
from functools import cache
from inspect import Signature, signature
from typing import Any, NamedTuple, cast

from crg_kernels.ops.contract import Kernels

Region = Callable[[Kernels], None]


class KernelCall(NamedTuple):
    kernel: str
    arguments: dict[str, Any]  # By name, with the defaults filled in.


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[KernelCall] = []

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        def record(*args: Any, **kwargs: Any) -> None:
            bound = _signature(kernel).bind(*args, **kwargs)
            bound.apply_defaults()
            self.calls.append(KernelCall(kernel, bound.arguments))

        return record


def recorded(region: Region) -> list[KernelCall]:
    """Nothing runs."""
    recorder = _Recorder()
    region(cast(Kernels, recorder))
    return recorder.calls


def make_calls(calls: Iterable[KernelCall], kernels: Kernels) -> None:
    for kernel, arguments in calls:
        getattr(kernels, kernel)(**arguments)


@cache
def _signature(kernel: str) -> Signature:
    return signature(getattr(Kernels(), kernel))

"""Folds neighbouring small kernels into one. On a few rows, each costs little more than its launch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from crg_kernels.ops.calls import KernelCall

_Arguments = dict[str, Any]


def folded(calls: Sequence[KernelCall]) -> Iterator[KernelCall]:
    index = 0
    while index < len(calls):
        replacement, count = [calls[index]], 1
        for kernels, fold in _FOLDS.items():
            run = calls[index : index + len(kernels)]
            if tuple(call.kernel for call in run) == kernels and (found := fold(*(x.arguments for x in run))):
                replacement, count = found, len(kernels)
                break
        yield from replacement
        index += count


def _residual_then_norm(linear: _Arguments, norm: _Arguments) -> list[KernelCall] | None:
    """cuBLAS would first copy the residual to its output."""
    if linear["residual"] is None or not _is_same(linear["out"], norm["x"]):
        return None
    return [
        KernelCall("linear", linear | {"residual": None}),
        KernelCall("rms_norm", norm | {"added_before": linear["residual"]}),
    ]


def _norm_then_residual(norm: _Arguments, scale: _Arguments) -> list[KernelCall] | None:
    if scale["factor"] != 1 or not scale["accumulate"] or not _is_same(norm["out"], scale["out"]):
        return None
    return [KernelCall("rms_norm", norm | {"added_after": scale["x"]})]


def _ropes_then_store(of_q: _Arguments, of_k: _Arguments, store: _Arguments) -> list[KernelCall] | None:
    cos, sin, k = of_q["cos"], of_q["sin"], store["k"]
    are_alike = _is_same(cos, of_k["cos"]) and _is_same(sin, of_k["sin"])
    are_whole = all(
        not x["inverse"] and x["head_size"] == 2 * cos.shape[1] == k.shape[2] for x in (of_q, of_k)
    )
    if not (are_alike and are_whole and _is_same(of_k["x"], k.flatten(1))):
        return None
    return [KernelCall("rope_and_store", store | {"q": of_q["x"], "cos": cos, "sin": sin})]


def _is_same(first: Tensor, second: Tensor) -> bool:
    """For rows of a buffer."""
    same_rows = len(first) == 1 or first.stride() == second.stride()
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape and same_rows


_FOLDS: dict[tuple[str, ...], Callable[..., list[KernelCall] | None]] = {
    ("linear", "rms_norm"): _residual_then_norm,
    ("rms_norm", "scale"): _norm_then_residual,
    ("rope", "rope", "store_entries"): _ropes_then_store,
}

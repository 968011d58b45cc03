"""bitsandbytes' linear layers, as the weights that they stand for.

Its own arithmetic differs by device, and at 8 bits it rounds the activations too.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crg_kernels.ops.weights import (
    NESTED_BLOCK,
    FourBitWeight,
    Int8Weight,
    NestedAbsmax,
    QuantisedWeight,
    RepackedWeight,
)

LAYERS = ("Linear4bit", "LinearNF4", "LinearFP4", "Linear8bitLt")
_PANEL_ROWS = 32
_is_dequantising = ContextVar("crg_is_dequantising", default=False)
_lock = threading.Lock()


def is_quantised(module: nn.Module) -> bool:
    return type(module).__module__ == "bitsandbytes.nn.modules" and type(module).__name__ in LAYERS


def weight_of(module: Any, dtype: torch.dtype) -> QuantisedWeight | None:
    """Views of a layer's tensors, unless we do not read their form. `dtype` is the model's."""
    if type(module).__name__ == "Linear8bitLt":
        absmax = module.state.SCB if getattr(module.weight, "SCB", None) is None else module.weight.SCB
        is_ready = absmax is not None and module.weight.dtype == torch.int8
        return Int8Weight(module.weight.data, absmax, dtype) if is_ready else None
    state = getattr(module.weight, "quant_state", None)
    if state is None or module.in_features % state.blocksize:
        return None
    levels, rows, pairs = module.weight.data.view(torch.uint8), module.out_features, state.blocksize // 2
    code = state.code
    if getattr(state, "packing_format_for_cpu", False):
        return RepackedWeight(levels.view(rows // _PANEL_ROWS, -1, pairs, _PANEL_ROWS), code, state.absmax)
    nested = None
    if state.nested:
        if state.state2.blocksize != NESTED_BLOCK:
            return None
        nested = NestedAbsmax(state.state2.code, state.state2.absmax, state.offset.view(1))
    elif state.absmax.dtype != torch.float32:
        return None
    return FourBitWeight(levels.view(rows, -1, pairs), code, state.absmax.view(rows, -1), nested, dtype)


class DequantisingForward:
    """Stands in for a layer's forward for as long as any thread is `dequantising`."""

    def __init__(self, module: Any) -> None:
        self._module, self.users = module, 0

    def __call__(self, x: Tensor) -> Tensor:
        module = self._module
        weight = weight_of(module, x.dtype) if _is_dequantising.get() else None
        if weight is None:
            return type(module).forward(module, x)
        if isinstance(weight, FourBitWeight):  # bitsandbytes has a kernel for this one.
            from bitsandbytes.functional import dequantize_4bit

            dense = dequantize_4bit(module.weight.data, module.weight.quant_state)
        else:
            dense = weight.dense()
        return F.linear(x, dense.to(x.dtype), None if module.bias is None else module.bias.to(x.dtype))


@contextmanager
def dequantising(model: nn.Module) -> Iterator[None]:
    """In this block and thread, each quantised layer multiplies by its dequantised weight."""
    layers = list(filter(is_quantised, model.modules())) if "bitsandbytes" in sys.modules else []
    with _lock:
        # A forward that someone else has replaced is left as it is.
        forwards = {layer: vars(layer).setdefault("forward", DequantisingForward(layer)) for layer in layers}
        ours = {layer: x for layer, x in forwards.items() if isinstance(x, DequantisingForward)}
        for forward in ours.values():
            forward.users += 1
    token = _is_dequantising.set(True)
    try:
        yield
    finally:
        _is_dequantising.reset(token)
        with _lock:
            for layer, forward in ours.items():
                forward.users -= 1
                if not forward.users:
                    del layer.forward

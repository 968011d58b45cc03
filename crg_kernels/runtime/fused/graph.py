"""Writes a decoder down as a list of operations. The weights stay in the model's own modules."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from crg_kernels.models import quantised
from crg_kernels.runtime.fused import lora
from crg_kernels.runtime.fused.operations import (
    GatedActivation,
    Linear,
    Op,
    RMSNorm,
    Rope,
    RouteAttention,
    Scale,
    Value,
)
from crg_kernels.runtime.fused.provenance import NotFusable

_ACTIVATION_KERNELS = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu"}


class Graph:
    """Each method appends the operations of one module, and returns their result."""

    def __init__(self, hidden_size: int, norm_offset: float, windows: list[int]) -> None:
        self._norm_offset, self._windows = norm_offset, windows
        self.inputs = [Value(hidden_size)]  # The embedding, and then any that a layer has of its own.
        self.stages: list[list[Op]] = []  # The operations of each layer, and then those of the head.
        self.attention_of: dict[int, RouteAttention] = {}  # By layer.
        self.angle_columns: dict[str | None, slice] = {}  # By type of layer, where a row has its RoPE angles.
        self.angle_count = 0

    def start_stage(self) -> None:
        self.stages.append([])

    def input(self, width: int) -> Value:
        self.inputs.append(Value(width))
        return self.inputs[-1]

    def linear(self, module: Any, x: Value, residual: Value | None = None) -> Value:
        base, adapters = lora.split(module)
        out = self._product(base, x, residual)
        for adapter in adapters:
            out = self._product(adapter.up, self.scale(self._product(adapter.down, x), adapter.scaling), out)
        return out

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._add(Scale((x,), Value(x.width), None, factor))

    def norm(self, module: Any, x: Value, residual: Value | None = None) -> Value:
        return self._add(
            RMSNorm((x,), Value(x.width), residual, module.weight, _eps(module), self._norm_offset)
        )

    def unweighted_norm(self, module: Any, x: Value, like: Tensor) -> Value:
        """It normalises groups as wide as `like`."""
        ones = _ones(len(like), like.dtype, like.device)
        return self._add(RMSNorm((x,), Value(x.width), None, ones, _eps(module), 0.0))

    def gated_activation(self, module: nn.Module, gate: Value, up: Value) -> Value:
        kernel = _ACTIVATION_KERNELS.get(type(module).__name__)
        if kernel is None:
            raise NotFusable(f"its activation is a {type(module).__name__}")
        return self._add(GatedActivation((gate, up), Value(gate.width), None, kernel))

    def rope(self, x: Value, head_size: int, layer_type: str | None = None) -> Value:
        """`layer_type` is for models whose angles differ by it."""
        if layer_type not in self.angle_columns:
            self.angle_columns[layer_type] = slice(self.angle_count, self.angle_count + head_size // 2)
            self.angle_count += head_size // 2
        return self._add(Rope((), x, None, self.angle_columns[layer_type]))

    def attention(self, module: Any, q: Value, k: Value, v: Value, softcap: float | None = None) -> Value:
        """With the very `k` of an earlier layer, it reads that layer's cache."""
        if module.training and module.attention_dropout:
            raise NotFusable("it is in training mode, with dropout")
        layer = module.layer_idx
        cached_layer = next((op.layer for op in self.attention_of.values() if op.inputs[1] is k), layer)
        self.attention_of[layer] = RouteAttention(
            inputs=(q, k, v),
            out=Value(q.width),
            residual=None,
            routes=Value(2 * q.width, is_fp32=True),
            stats=Value(2 * q.width // module.head_dim, is_fp32=True),
            layer=layer,
            cached_layer=cached_layer,
            head_size=module.head_dim,
            scale=module.scaling,
            window=self._windows[cached_layer],
            softcap=softcap or 0.0,
        )
        return self._add(self.attention_of[layer])

    def _product(self, module: Any, x: Value, residual: Value | None = None) -> Value:
        weight = quantised.weight_of(module) if quantised.is_quantised(module) else module.weight
        if weight is None:
            raise NotFusable(f"its {type(module).__name__} keeps its weight in a form that no kernel reads")
        return self._add(Linear((x,), Value(weight.shape[0]), residual, weight, module.bias))

    def _add(self, op: Op) -> Value:
        self.stages[-1].append(op)
        return op.out


def _eps(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


@cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Always the same tensor, as a captured pass holds its address."""
    with torch.inference_mode(False):
        return torch.ones(width, dtype=dtype, device=device)

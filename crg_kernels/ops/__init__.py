"""The kernels on plain tensors, for people with their own decoding loop."""

from crg_kernels.ops.attention import (
    RouteGradients,
    Split,
    attention_inputs,
    gated_attention,
    route_effects,
    split_routes,
)
from crg_kernels.ops.backends import Backend, kernels
from crg_kernels.ops.contract import PADDING, TEXT, VISUAL, Attention, Kernels

__all__ = [
    "PADDING",
    "TEXT",
    "VISUAL",
    "Attention",
    "Backend",
    "Kernels",
    "RouteGradients",
    "Split",
    "attention_inputs",
    "gated_attention",
    "kernels",
    "route_effects",
    "split_routes",
]

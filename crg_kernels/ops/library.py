"""Route attention as `torch.ops.crg.*`, with autograd and fake kernels."""

from typing import Any

import torch
from torch import Tensor

from crg_kernels import meter
from crg_kernels.ops.backends import kernels
from crg_kernels.ops.contract import Attention, wide_dtype

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor keys, Tensor values, Tensor kinds, Tensor span, Tensor gates, "
    "float scale, int window, float softcap, str backend"
)
torch.library.define("crg::attention", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "crg::attention_backward",
    f"(Tensor grad, Tensor routes, Tensor stats, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)


def packed(x: Tensor) -> Tensor:
    """`x` with a contiguous last dimension, as the kernels need it."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _per_route(q: Tensor, *trailing: int) -> Tensor:
    return q.new_empty((*q.shape[:3], 2, *trailing), dtype=wide_dtype(q.dtype))


@torch.library.register_fake("crg::attention")
def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), _per_route(q, q.shape[3]), _per_route(q)


@torch.library.register_fake("crg::attention_backward")
def _gradients(
    grad: Tensor, routes: Tensor, stats: Tensor, q: Tensor, k: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return _per_route(q), q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


def _inputs(inputs: tuple[Any, ...]) -> Attention:
    return Attention._make((*map(packed, inputs[:8]), *inputs[8:11]))


@torch.library.impl("crg::attention", "default")
def _attention(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    a = _inputs(inputs)
    outputs = _outputs(a.q)
    with torch.autocast(a.q.device.type, enabled=False):
        kernels(inputs[-1], a.q.device, a.q.dtype).attention(a, *outputs)
    return outputs


@torch.library.impl("crg::attention_backward", "default")
def _attention_backward(grad: Tensor, routes: Tensor, stats: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    a = _inputs(inputs)
    outputs = _gradients(grad, routes, stats, a.q, a.k)
    with torch.autocast(a.q.device.type, enabled=False), meter.phase("effects"):
        kernels(inputs[-1], a.q.device, a.q.dtype).attention_backward(
            a, packed(grad), routes, stats, *outputs
        )
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:8])
    ctx.options = inputs[8:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_routes: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None and d_routes is None:
        return (None,) * 12
    *saved, gates = ctx.saved_tensors
    d_gates, parts = None, []
    if d_out is not None:
        d_gates, *own = torch.ops.crg.attention_backward(d_out, *saved, gates, *ctx.options)
        parts.append(own)
    if d_routes is not None:  # A route is the gated output with its own gate at 1 and the other at 0.
        for route, only in enumerate(torch.eye(2, dtype=gates.dtype, device=gates.device)):
            grad = d_routes[:, :, :, route].to(saved[2].dtype)
            parts.append(
                torch.ops.crg.attention_backward(grad, *saved, only.expand_as(gates), *ctx.options)[1:]
            )
    dq, dk, dv = (sum(rest, first) for first, *rest in zip(*parts, strict=True))
    return dq, dk, dv, None, None, None, None, d_gates, None, None, None, None


torch.library.register_autograd("crg::attention", _backward, setup_context=_save)

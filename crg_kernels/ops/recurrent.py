"""The contract of the kernels for recurrent layers: a short convolution, and the gated delta rule.

As in attention, a row reads what came before it and writes nothing. `places` [N, 2] int32 gives each row's
sequence and position. The inputs of a sequence's latest R positions lie in a ring, position p at p % R.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crg_kernels.ops.precision import upcast

L2_NORM_EPS = 1e-6


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself."""

    past: Tensor  # [S, R, C], the ring of its inputs
    weight: Tensor  # [C, K]. The last of the K meets the row's own input.
    bias: Tensor | None  # [C]
    silu: bool  # Whether SiLU follows.


class DeltaNet(NamedTuple):
    """A gated DeltaNet with H value heads, and Hk key heads that each serve H / Hk of them.

    A position's inputs are qkv [2 * Hk * Dk + H * Dv], a [H] and b [H]. With q and k scaled to unit length,
    it changes a head's state M and gives an output:

        M = M * exp(-exp(a_log) * softplus(a + dt_bias))
        M = M + outer(k, sigmoid(b) * (v - k @ M))
        out = q @ M / sqrt(Dk)

    A row starts from its sequence's state, and takes that through the ring up to its own position.
    """

    state: Tensor  # [S, H, Dk, Dv] fp32
    starts: Tensor  # [S] int32: the first position that the state has not been through
    past_qkv: Tensor  # [S, R, 2 * Hk * Dk + H * Dv]
    past_a: Tensor  # [S, R, H]
    past_b: Tensor  # [S, R, H]
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H]

    @property
    def key_heads(self) -> int:
        _, heads, key_size, value_size = self.state.shape
        return (self.past_qkv.shape[2] - heads * value_size) // (2 * key_size)


class RecurrentKernels:
    """A part of `Kernels`."""

    def convolve(self, layer: Convolution, places: Tensor, x: Tensor, out: Tensor) -> None:
        """out [N, C] from the rows' own inputs x [N, C], and those of the K - 1 positions before each."""
        summed = _convolved(layer, places, x)
        out.copy_(F.silu(summed) if layer.silu else summed)

    def convolve_backward(
        self, layer: Convolution, places: Tensor, x: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        """out = the gradient of `convolve` with respect to x."""
        grad = upcast(grad)
        if layer.silu:
            grad = torch.ops.aten.silu_backward(grad, _convolved(layer, places, x))
        out.copy_(grad * layer.weight[:, -1])

    def delta_rule(
        self, layer: DeltaNet, places: Tensor, qkv: Tensor, a: Tensor, b: Tensor, out: Tensor
    ) -> None:
        """out [N, H * Dv] from the rows' own inputs. A row goes through R earlier positions at most."""
        step = _Step(layer, qkv, a, b)
        state = step.applied_to(_state_before(layer, *places.unbind(1)))
        out.copy_((step.q[..., None] * state).sum(2).flatten(1) * step.scale)

    def delta_rule_backward(
        self,
        layer: DeltaNet,
        places: Tensor,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        grad: Tensor,
        d_qkv: Tensor,
        d_a: Tensor,
        d_b: Tensor,
    ) -> None:
        """The gradients of `delta_rule` with respect to the rows' own inputs."""
        step = _Step(layer, qkv, a, b)
        g = upcast(grad).view_as(step.v) * step.scale
        recalled = step.decay * (_state_before(layer, *places.unbind(1)) * g[:, :, None]).sum(3)
        overlap = _dot(step.q, step.k)
        error = _dot(g, step.v) - _dot(step.k, recalled)
        written = step.beta * overlap  # How much of its own value the row reads back.
        dq = step.before_norm(recalled + step.beta * error * step.k, step.q, step.inverse_q)
        dk = step.before_norm(step.beta * error * step.q - written * recalled, step.k, step.inverse_k)
        d_qkv.copy_(torch.cat([dq, dk, (written * g).flatten(1)], 1))
        d_log_decay = _dot(step.q - written * step.k, recalled)
        d_a.copy_(-d_log_decay[..., 0] * step.rate * step.time.sigmoid())
        d_b.copy_((error * written * (1 - step.beta))[..., 0])

    def delta_rule_advance(self, layer: DeltaNet, ends: Tensor) -> None:
        """Take each sequence's state, in place, through the positions from its start up to `ends` [S]."""
        layer.state.copy_(_state_before(layer, torch.arange(len(ends), device=ends.device), ends))

    def copy_positions(self, positions: Tensor, out: Tensor) -> None:
        """out = positions, both [S] int32. It moves the starts once all layers' states have been advanced."""
        out.copy_(positions)


def _at(ring: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
    size = ring.shape[1]
    return ring.flatten(0, 1).index_select(0, sequences * size + positions % size)


def _convolved(layer: Convolution, places: Tensor, x: Tensor) -> Tensor:
    sequences, positions = places.unbind(1)
    taps = upcast(layer.weight).flip(1).unbind(1)
    summed = upcast(x) * taps[0]
    for distance in range(1, len(taps)):
        summed = summed + _at(layer.past, sequences, positions - distance) * taps[distance]
    return summed if layer.bias is None else summed + layer.bias


def _state_before(layer: DeltaNet, sequences: Tensor, positions: Tensor) -> Tensor:
    state, starts = (x.index_select(0, sequences) for x in (layer.state, layer.starts))
    for offset in range(layer.past_qkv.shape[1]):
        inputs = (_at(x, sequences, starts + offset) for x in (layer.past_qkv, layer.past_a, layer.past_b))
        is_before = (starts + offset < positions)[:, None, None, None]
        state = torch.where(is_before, _Step(layer, *inputs).applied_to(state), state)
    return state


class _Step:
    """One position of each of N sequences. Vectors are [N, H, size], and a head's numbers [N, H, 1]."""

    def __init__(self, layer: DeltaNet, qkv: Tensor, a: Tensor, b: Tensor) -> None:
        _, heads, key_size, value_size = layer.state.shape
        self._group, self.scale = heads // layer.key_heads, key_size**-0.5
        key_width = layer.key_heads * key_size
        q, k, v = upcast(qkv).split([key_width, key_width, heads * value_size], 1)
        self.q, self.inverse_q = self._normalised(q.unflatten(1, (-1, key_size)))
        self.k, self.inverse_k = self._normalised(k.unflatten(1, (-1, key_size)))
        self.v = v.unflatten(1, (heads, value_size))
        self.rate, self.time = upcast(layer.a_log).exp(), upcast(a) + layer.dt_bias
        self.decay = (-self.rate * F.softplus(self.time)).exp()[..., None]
        self.beta = upcast(b).sigmoid()[..., None]

    def applied_to(self, state: Tensor) -> Tensor:
        state = state * self.decay[..., None]
        delta = self.beta * (self.v - (self.k[..., None] * state).sum(2))
        return state + self.k[..., None] * delta[:, :, None]

    def before_norm(self, grad: Tensor, unit: Tensor, inverse: Tensor) -> Tensor:
        """The gradient of q or k as it was given, [N, Hk * Dk]."""
        by_head = inverse * (grad - unit * _dot(grad, unit))
        return by_head.unflatten(1, (-1, self._group)).sum(2).flatten(1)

    def _normalised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x[:, :, None].expand(-1, -1, self._group, -1).flatten(1, 2)
        inverse = (_dot(x, x) + L2_NORM_EPS).rsqrt()
        return x * inverse, inverse


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)

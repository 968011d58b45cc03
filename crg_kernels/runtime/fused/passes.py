"""The forward pass and its input gradient, as kernel calls on fixed buffers.

Rows are independent. Each has its own seat in the cache, span, RoPE angles and gates.
"""

from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crg_kernels.ops import Attention, Kernels
from crg_kernels.ops.contract import wide_dtype
from crg_kernels.runtime.fused.stack import Stack


class Activations(NamedTuple):
    """One layer's activations for some rows: what its backward pass reads."""

    hidden: Tensor  # The layer's input.
    q: Tensor
    k: Tensor
    v: Tensor
    raw_q: Tensor  # Before QK-norm; empty in models without it.
    raw_k: Tensor
    middle: Tensor  # The residual stream after attention.
    gate: Tensor
    up: Tensor
    qk: Tensor  # q and k side by side.
    routes: Tensor
    stats: Tensor


class Tape:
    """The activations of all layers, laid out so that two copies save a row. One more holds the output."""

    def __init__(self, stack: Stack, layers: int, rows: int, dtype: torch.dtype) -> None:
        q, kv = stack.heads * stack.head_size, stack.kv_heads * stack.head_size
        widths = {"hidden": stack.hidden, "q": q, "k": kv, "v": kv}
        widths |= {"raw_q": q * stack.norms_qk, "raw_k": kv * stack.norms_qk}
        widths |= {"middle": stack.hidden, "gate": stack.inner, "up": stack.inner}
        edges = [0, *accumulate(widths.values())]
        self._columns = dict(zip(widths, starmap(slice, pairwise(edges)), strict=True))
        self._columns["qk"] = slice(self._columns["q"].start, self._columns["k"].stop)
        self._heads, self._head_size = stack.heads, stack.head_size
        self.activations = torch.zeros((layers + 1, rows, edges[-1]), dtype=dtype, device=stack.device)
        # The two routes and the softmax's statistics, with room to keep each row aligned.
        shape = (layers + 1, rows, 2 * q + 16 * stack.heads)
        self.softmax = self.activations.new_zeros(shape, dtype=wide_dtype(dtype))
        self.hidden = self.activations[:, :, self._columns["hidden"]]
        kv_columns = slice(self._columns["k"].start, self._columns["v"].stop)
        self.kv = self.activations[:layers, :, kv_columns].unflatten(2, (2, stack.kv_heads, -1))

    def layer(self, index: int, rows: int) -> Activations:
        activations, softmax = self.activations[index, :rows], self.softmax[index, :rows]
        routes_end = 2 * self._heads * self._head_size
        return Activations(
            **{name: activations[:, columns] for name, columns in self._columns.items()},
            routes=softmax[:, :routes_end].unflatten(1, (self._heads, 2, self._head_size)),
            stats=softmax[:, routes_end : routes_end + 2 * self._heads].unflatten(1, (self._heads, 2)),
        )


class Sizes(NamedTuple):
    """All that the buffers depend on, but for the cache's capacity."""

    seats: int
    layers: tuple[int, ...]  # Where gates act.
    rows: int  # The most in a sweep.
    pending: int
    effects: bool


class Passes:
    """The buffers, and the regions that run on them.

    The forward writes the `live` tape. The backward reads the `saved` one, whose layer 0 is the first gated.
    """

    cache: Tensor  # [layer, 2, seat, Hkv, capacity, D]
    kinds: Tensor  # [seat, capacity]

    def __init__(self, stack: Stack, dtype: torch.dtype, sizes: Sizes) -> None:
        self.stack, self.sizes, self.first = stack, sizes, sizes.layers[0]
        layers, rows, width = len(stack.layers), sizes.rows, stack.heads * stack.head_size
        saved_layers = layers - self.first if sizes.effects else 0
        self.live = Tape(stack, layers, rows, dtype)
        self.saved = Tape(stack, saved_layers, sizes.pending, dtype)
        zeros, fp32_zeros = self.live.activations.new_zeros, self.live.softmax.new_zeros
        self.logits = zeros((rows, stack.vocabulary))  # In the backward pass, their gradient.
        self.seats = zeros(rows, dtype=torch.int32)
        self.span = zeros((rows, 2), dtype=torch.int32)
        self.angles = fp32_zeros((rows, 2, stack.head_size // 2))  # cos, sin
        self.effects = fp32_zeros((layers, rows, stack.heads, 2))
        self.gates = torch.ones_like(self.effects)
        self._unit_gates = torch.ones_like(self.gates[0])
        self._normed = zeros((rows, stack.hidden))
        self._stream = zeros((rows, stack.hidden))
        self._mixed = zeros((rows, width))
        self._product = zeros((rows, stack.inner))
        self._head_gradients = zeros((saved_layers, sizes.pending, width))  # G
        self._gradients = Tape(stack, 0, sizes.pending, dtype)

    def lower_layers(self, kernels: Kernels, rows: int) -> None:
        """From the embedding to the first gated layer."""
        for index in range(self.first):
            self._layer_forward(kernels, index, rows, splits=False)

    def upper_layers(self, kernels: Kernels, rows: int, start: int, splits: bool) -> None:
        """From layer `start` to the logits. `splits` keeps the two routes apart, for the backward pass."""
        for index in range(start, len(self.stack.layers)):
            self._layer_forward(kernels, index, rows, splits)
        _norm(kernels, self.stack.norm, self.live.hidden[-1, :rows], self._normed[:rows])
        _linear(kernels, self.stack.head, self._normed[:rows], self.logits[:rows])

    def _layer_forward(self, kernels: Kernels, index: int, rows: int, splits: bool) -> None:
        layer, x = self.stack.layers[index], self.live.layer(index, rows)
        attention, mlp = layer.self_attn, layer.mlp
        normed, mixed, product = self._normed[:rows], self._mixed[:rows], self._product[:rows]
        _norm(kernels, layer.input_layernorm, x.hidden, normed)
        _linear(kernels, attention.q_proj, normed, x.raw_q if self.stack.norms_qk else x.q)
        _linear(kernels, attention.k_proj, normed, x.raw_k if self.stack.norms_qk else x.k)
        _linear(kernels, attention.v_proj, normed, x.v)
        if self.stack.norms_qk:
            _norm(kernels, attention.q_norm, x.raw_q, x.q)
            _norm(kernels, attention.k_norm, x.raw_k, x.k)
        kernels.rope(x.qk, self.angles[:rows, 0], self.angles[:rows, 1])
        kernels.attention(
            self._attention(index, x, self.gates[index, :rows]),
            self._by_head(mixed),
            self._batched(x.routes) if splits else None,
            self._batched(x.stats) if splits else None,
            self._seats_of(rows),
        )
        _linear(kernels, attention.o_proj, mixed, x.middle, residual=x.hidden)
        _norm(kernels, layer.post_attention_layernorm, x.middle, normed)
        _linear(kernels, mlp.gate_proj, normed, x.gate)
        _linear(kernels, mlp.up_proj, normed, x.up)
        kernels.swiglu(x.gate, x.up, product)
        _linear(kernels, mlp.down_proj, product, self.live.hidden[index + 1, :rows], residual=x.middle)

    def backward(self, kernels: Kernels, rows: int) -> None:
        """From the gradient in `logits` to `effects`, for the first saved rows."""
        stack = self.stack
        d_normed, d_stream = self._normed[:rows], self._stream[:rows]
        d_product, d = self._product[:rows], self._gradients.layer(0, rows)
        kernels.linear_backward(self.logits[:rows], stack.head.weight, d_normed)
        _norm_backward(kernels, stack.norm, d_normed, self.saved.hidden[-1, :rows], d_stream)
        for index in reversed(range(self.first, len(stack.layers))):
            layer, x = stack.layers[index], self.saved.layer(index - self.first, rows)
            attention, mlp = layer.self_attn, layer.mlp
            d_mixed = self._head_gradients[index - self.first, :rows]
            kernels.linear_backward(d_stream, mlp.down_proj.weight, d_product)
            kernels.swiglu_backward(d_product, x.gate, x.up, d.gate, d.up)
            kernels.linear_backward(d.gate, mlp.gate_proj.weight, d_normed)
            kernels.linear_backward(d.up, mlp.up_proj.weight, d_normed, accumulate=True)
            _norm_backward(
                kernels, layer.post_attention_layernorm, d_normed, x.middle, d_stream, accumulate=True
            )
            kernels.linear_backward(d_stream, attention.o_proj.weight, d_mixed)
            kernels.attention_backward(
                self._attention(index, x, self._unit_gates[:rows]),
                self._by_head(d_mixed),
                self._batched(x.routes),
                self._batched(x.stats),
                self._batched(self.effects[index, :rows]),
                self._by_head(d.q),
                self._by_head(d.k),
                self._by_head(d.v),
                self._seats_of(rows),
            )
            if index == self.first:
                break
            kernels.rope(d.qk, self.angles[:rows, 0], self.angles[:rows, 1], inverse=True)
            if stack.norms_qk:
                _norm_backward(kernels, attention.q_norm, d.q, x.raw_q, d.q)
                _norm_backward(kernels, attention.k_norm, d.k, x.raw_k, d.k)
            kernels.linear_backward(d.q, attention.q_proj.weight, d_normed)
            kernels.linear_backward(d.k, attention.k_proj.weight, d_normed, accumulate=True)
            kernels.linear_backward(d.v, attention.v_proj.weight, d_normed, accumulate=True)
            _norm_backward(kernels, layer.input_layernorm, d_normed, x.hidden, d_stream, accumulate=True)

    def saved_attention(self, index: int, rows: int) -> tuple[Attention, Tensor]:
        """A layer's attention inputs and G, as the latest backward pass had them."""
        saved = index - self.first
        inputs = self._attention(index, self.saved.layer(saved, rows), self._unit_gates[:rows])
        return inputs, self._by_head(self._head_gradients[saved, :rows])

    def _attention(self, index: int, x: Activations, gates: Tensor) -> Attention:
        return Attention(
            q=self._by_head(x.q),
            k=self._by_head(x.k),
            v=self._by_head(x.v),
            keys=self.cache[index, 0],
            values=self.cache[index, 1],
            kinds=self.kinds,
            span=self._batched(self.span[: len(gates)]),
            gates=self._batched(gates),
            scale=self.stack.layers[index].self_attn.scaling,
            window=self.stack.windows[index],
        )

    def _batched(self, x: Tensor) -> Tensor:
        """[rows, ...] as [B, R, ...]. With one seat, all rows share each read of its keys."""
        return x[None] if self.sizes.seats == 1 else x[:, None]

    def _seats_of(self, rows: int) -> Tensor | None:
        return None if self.sizes.seats == 1 else self.seats[:rows]

    def _by_head(self, x: Tensor) -> Tensor:
        return self._batched(x.unflatten(1, (-1, self.stack.head_size)))


def _linear(kernels: Kernels, module: Any, x: Tensor, out: Tensor, residual: Tensor | None = None) -> None:
    kernels.linear(x, module.weight, out, module.bias, residual)


def _norm(kernels: Kernels, module: Any, x: Tensor, out: Tensor) -> None:
    kernels.rms_norm(x, module.weight, module.variance_epsilon, out)


def _norm_backward(
    kernels: Kernels, module: Any, grad: Tensor, x: Tensor, out: Tensor, accumulate: bool = False
) -> None:
    kernels.rms_norm_backward(grad, x, module.weight, module.variance_epsilon, out, accumulate)

"""The forward pass and its input gradient, as kernel calls on fixed buffers.

Rows are independent, and ordered by slot and then by sequence: row = slot * batch + sequence.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crg_kernels.ops import Attention, Kernels
from crg_kernels.ops.contract import wide_dtype
from crg_kernels.runtime.fused.stack import Stack


class Record(NamedTuple):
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
    """The records of all layers, laid out so that a row is saved in two copies. One more holds the output."""

    def __init__(self, stack: Stack, layers: int, rows: int, dtype: torch.dtype) -> None:
        q, kv = stack.heads * stack.head_size, stack.kv_heads * stack.head_size
        raw = [q, kv] if stack.norms_qk else [0, 0]
        edges = [0, *accumulate([stack.hidden, q, kv, kv, *raw, stack.hidden, stack.inner, stack.inner])]
        self._columns = [*pairwise(edges), (edges[1], edges[3])]
        self._head = (stack.heads, 2, stack.head_size)
        self.narrow = torch.zeros((layers + 1, rows, edges[-1]), dtype=dtype, device=stack.device)
        self.wide = self.narrow.new_zeros(
            (layers + 1, rows, 2 * q + 16 * stack.heads), dtype=wide_dtype(dtype)
        )
        self.hidden = self.narrow[:, :, : edges[1]]
        self.kv = self.narrow[:layers, :, edges[2] : edges[4]].unflatten(2, (2, stack.kv_heads, -1))

    def record(self, layer: int, rows: int) -> Record:
        narrow, wide = self.narrow[layer, :rows], self.wide[layer, :rows]
        heads, _, size = self._head
        routes = wide[:, : 2 * heads * size].unflatten(1, self._head)
        stats = wide[:, 2 * heads * size : 2 * heads * (size + 1)].unflatten(1, (heads, 2))
        return Record._make([*(narrow[:, start:end] for start, end in self._columns), routes, stats])


class Passes:
    """The buffers of one batch size and schedule, and the two regions that run on them.

    The forward writes the `live` tape. The backward reads the `saved` one, whose layer 0 is the first gated.
    """

    cache: Tensor  # [layer, 2, B, Hkv, capacity, D]
    kinds: Tensor  # [B, capacity]

    def __init__(
        self, stack: Stack, dtype: torch.dtype, batch: int, first: int, depth: int, carry: int
    ) -> None:
        self.stack, self.batch, self.first = stack, batch, first
        layers, rows = len(stack.layers), (depth + carry) * batch
        self.live = Tape(stack, layers, rows, dtype)
        self.saved = Tape(stack, layers - first, depth * batch, dtype)
        narrow, wide = self.live.narrow.new_zeros, self.live.wide.new_zeros
        self.logits = narrow((rows, stack.vocabulary))  # In the backward pass, their gradient.
        self.angles = wide((rows, 2, stack.head_size // 2))  # cos, sin
        self.span = wide((rows, 2), dtype=torch.int32)
        self.gates, self.effects = wide((2, layers, rows, stack.heads, 2)).unbind()
        self.gates.fill_(1)
        self._unit = torch.ones_like(self.gates[0])
        self._normed, self._stream = narrow((2, rows, stack.hidden)).unbind()
        self._mixed = narrow((rows, stack.heads * stack.head_size))
        self._product = narrow((rows, stack.inner))
        self._head_gradients = narrow((layers - first, depth * batch, stack.heads * stack.head_size))  # G
        self._gradients = Tape(stack, 0, depth * batch, dtype)

    def forward(self, kernels: Kernels, probes: int, gated: int, splits: bool, start: int) -> None:
        """`probes` slots from the embedding up. After them, `gated` slots join at layer `start`.

        `splits` keeps the two routes apart, as the backward pass needs them.
        """
        stack, rows = self.stack, (probes + gated) * self.batch
        for index, layer in enumerate(stack.layers):
            if count := rows if index >= start else probes * self.batch:
                self._layer_forward(kernels, index, layer, count, splits and index >= self.first)
        _norm(kernels, stack.norm, self.live.hidden[-1, :rows], self._normed[:rows])
        _linear(kernels, stack.head, self._normed[:rows], self.logits[:rows])

    def _layer_forward(self, kernels: Kernels, index: int, layer: Any, rows: int, splits: bool) -> None:
        x, attention, mlp = self.live.record(index, rows), layer.self_attn, layer.mlp
        normed, mixed, product = self._normed[:rows], self._mixed[:rows], self._product[:rows]
        _norm(kernels, layer.input_layernorm, x.hidden, normed)
        _linear(kernels, attention.q_proj, normed, x.raw_q if self.stack.norms_qk else x.q)
        _linear(kernels, attention.k_proj, normed, x.raw_k if self.stack.norms_qk else x.k)
        _linear(kernels, attention.v_proj, normed, x.v)
        if self.stack.norms_qk:
            _norm(kernels, attention.q_norm, x.raw_q, x.q)
            _norm(kernels, attention.k_norm, x.raw_k, x.k)
        kernels.rope(x.qk, self.angles[:rows, 0], self.angles[:rows, 1])
        kept = (self._by_sequence(x.routes), self._by_sequence(x.stats)) if splits else (None, None)
        kernels.attention(self._attention(index, x, self.gates[index, :rows]), self._by_head(mixed), *kept)
        _linear(kernels, attention.o_proj, mixed, x.middle, residual=x.hidden)
        _norm(kernels, layer.post_attention_layernorm, x.middle, normed)
        _linear(kernels, mlp.gate_proj, normed, x.gate)
        _linear(kernels, mlp.up_proj, normed, x.up)
        kernels.swiglu(x.gate, x.up, product)
        _linear(kernels, mlp.down_proj, product, self.live.hidden[index + 1, :rows], residual=x.middle)

    def backward(self, kernels: Kernels, slots: int) -> None:
        """From the gradient in `logits` to `effects`, for the first saved slots."""
        stack, rows = self.stack, slots * self.batch
        d_normed, d_stream = self._normed[:rows], self._stream[:rows]
        d_product, d = self._product[:rows], self._gradients.record(0, rows)
        kernels.linear_backward(self.logits[:rows], stack.head.weight, d_normed)
        _norm_backward(kernels, stack.norm, d_normed, self.saved.hidden[-1, :rows], d_stream)
        for index in reversed(range(self.first, len(stack.layers))):
            layer, x = stack.layers[index], self.saved.record(index - self.first, rows)
            attention, mlp, d_mixed = (
                layer.self_attn,
                layer.mlp,
                self._head_gradients[index - self.first, :rows],
            )
            kernels.linear_backward(d_stream, mlp.down_proj.weight, d_product)
            kernels.swiglu_backward(d_product, x.gate, x.up, d.gate, d.up)
            kernels.linear_backward(d.gate, mlp.gate_proj.weight, d_normed)
            kernels.linear_backward(d.up, mlp.up_proj.weight, d_normed, True)
            _norm_backward(kernels, layer.post_attention_layernorm, d_normed, x.middle, d_stream, True)
            kernels.linear_backward(d_stream, attention.o_proj.weight, d_mixed)
            kernels.attention_backward(
                self._attention(index, x, self._unit[:rows]),
                self._by_head(d_mixed),
                *map(self._by_sequence, (x.routes, x.stats, self.effects[index, :rows])),
                *map(self._by_head, (d.q, d.k, d.v)),
            )
            if index == self.first:
                break
            kernels.rope(d.qk, self.angles[:rows, 0], self.angles[:rows, 1], True)
            if stack.norms_qk:
                _norm_backward(kernels, attention.q_norm, d.q, x.raw_q, d.q)
                _norm_backward(kernels, attention.k_norm, d.k, x.raw_k, d.k)
            kernels.linear_backward(d.q, attention.q_proj.weight, d_normed)
            kernels.linear_backward(d.k, attention.k_proj.weight, d_normed, True)
            kernels.linear_backward(d.v, attention.v_proj.weight, d_normed, True)
            _norm_backward(kernels, layer.input_layernorm, d_normed, x.hidden, d_stream, True)

    def saved_attention(self, index: int, slots: int) -> tuple[Attention, Tensor]:
        """A layer's attention inputs and G, as the latest backward pass had them."""
        rows, saved = slots * self.batch, index - self.first
        inputs = self._attention(index, self.saved.record(saved, rows), self._unit[:rows])
        return inputs, self._by_head(self._head_gradients[saved, :rows])

    def _attention(self, index: int, x: Record, gates: Tensor) -> Attention:
        q, k, v = map(self._by_head, (x.q, x.k, x.v))
        span, gates = self._by_sequence(self.span[: len(gates)]), self._by_sequence(gates)
        scale, window = self.stack.layers[index].self_attn.scaling, self.stack.windows[index]
        return Attention(
            q, k, v, self.cache[index, 0], self.cache[index, 1], self.kinds, span, gates, scale, window
        )

    def _by_sequence(self, x: Tensor) -> Tensor:
        """[slots * B, ...] as [B, slots, ...]."""
        return x.view(-1, self.batch, *x.shape[1:]).transpose(0, 1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(len(x) // self.batch, self.batch, -1, self.stack.head_size).transpose(0, 1)


def _linear(kernels: Kernels, module: Any, x: Tensor, out: Tensor, residual: Tensor | None = None) -> None:
    kernels.linear(x, module.weight, out, module.bias, residual)


def _norm(kernels: Kernels, module: Any, x: Tensor, out: Tensor) -> None:
    kernels.rms_norm(x, module.weight, module.variance_epsilon, out)


def _norm_backward(
    kernels: Kernels, module: Any, grad: Tensor, x: Tensor, out: Tensor, add: bool = False
) -> None:
    kernels.rms_norm_backward(grad, x, module.weight, module.variance_epsilon, out, add)

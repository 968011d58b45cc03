"""The operations of recurrent layers. Like attention, each reads its own inputs at earlier positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from crg_kernels.ops.recurrent import Convolution, DeltaNet
from crg_kernels.runtime.fused.operations import Op, Rows, Target, Value

_STORED_RUN = 256  # The most columns that one of a kernel's tasks stores.


@dataclass(eq=False)
class RecurrentOp(Op):
    """The inputs of the latest positions are kept in a ring."""

    layer: int

    can_accumulate = False

    @property
    def saved(self) -> tuple[Value, ...]:
        return self.inputs


@dataclass(eq=False)
class Convolve(RecurrentOp):
    weight: Tensor  # [channel, tap]
    bias: Tensor | None
    silu: bool

    def forward(self, rows: Rows) -> None:
        (x,) = self.inputs
        _store_seen(rows, x, x)
        rows.kernels.convolve(self._layer(rows), _places(rows), rows[x], rows[self.out])

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        x = rows[self.inputs[0]]
        rows.kernels.convolve_backward(self._layer(rows), _places(rows), x, grad, targets[0].tensor)

    def _layer(self, rows: Rows) -> Convolution:
        return Convolution(rows.recurrent_cache.past(self.inputs[0]), self.weight, self.bias, self.silu)


@dataclass(eq=False)
class DeltaRule(RecurrentOp):
    """Its inputs are qkv, a and b."""

    a_log: Tensor
    dt_bias: Tensor
    key_size: int

    @property
    def state_shape(self) -> tuple[int, int, int]:
        heads = len(self.a_log)
        return heads, self.key_size, self.out.width // heads

    def forward(self, rows: Rows) -> None:
        qkv, a, b = self.inputs
        _store_seen(rows, qkv, qkv)
        _store_seen(rows, a, b)
        rows.kernels.delta_rule(*self._arguments(rows), rows[self.out])

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        d_qkv, d_a, d_b = (target.tensor for target in targets)
        rows.kernels.delta_rule_backward(*self._arguments(rows), grad, d_qkv, d_a, d_b)

    def _arguments(self, rows: Rows) -> tuple[DeltaNet, Tensor, Tensor, Tensor, Tensor]:
        qkv, a, b = (rows[value] for value in self.inputs)
        return rows.recurrent_cache.delta_net(self), _places(rows), qkv, a, b


def _places(rows: Rows) -> Tensor:
    return rows.recurrent_cache.places[: rows.count]


def _store_seen(rows: Rows, first: Value, second: Value) -> None:
    """Put two inputs of the seen rows in the ring, as if they were the heads of a key and of a value."""
    cache, run = rows.recurrent_cache, math.gcd(first.width, _STORED_RUN)
    k, v = (rows[value].unflatten(1, (-1, run)) for value in (first, second))
    keys, values = (cache.past(value).unflatten(2, (-1, run)).transpose(1, 2) for value in (first, second))
    seats, _ = rows.seen_places
    rows.kernels.store_entries(k, v, keys, values, seats, cache.seen_slots[: rows.count])

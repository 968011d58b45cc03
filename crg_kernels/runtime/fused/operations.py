"""The operations that a decoder layer is made of, each with its forward and its input gradient.

Rows are independent, and a `Value` stands for one vector in each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from crg_kernels.ops import Attention, Kernels
from crg_kernels.ops.weights import Weight

if TYPE_CHECKING:
    from crg_kernels.runtime.fused.recurrent_cache import RecurrentCache


@dataclass(eq=False)
class Value:
    width: int
    is_fp32: bool = False  # At least, whatever the dtype of the other activations.


class Rows(Protocol):
    """The rows that a pass runs on."""

    kernels: Kernels
    count: int
    splits: bool  # Whether attention keeps its two routes apart, for the backward pass.

    @property
    def seats(self) -> Tensor | None:
        """Each row's, unless there is only one."""

    @property
    def seen_places(self) -> tuple[Tensor, Tensor]:
        """Each row's seat, and its position if later rows see it, or else a negative one."""

    @property
    def recurrent_cache(self) -> "RecurrentCache": ...

    def __getitem__(self, value: Value) -> Tensor: ...

    def batched(self, x: Tensor, *shape: int) -> Tensor:
        """[rows, width] as [B, R, *shape]."""

    def angles(self, columns: slice) -> tuple[Tensor, Tensor]: ...

    def attention(self, op: "RouteAttention") -> Attention: ...

    def effects(self, layer: int) -> Tensor: ...


class Target(NamedTuple):
    """Where an input's gradient goes."""

    tensor: Tensor
    accumulate: bool


@dataclass(eq=False)
class Op:
    inputs: tuple[Value, ...]
    out: Value
    residual: Value | None  # It is added to the result.

    can_accumulate = True  # Whether `backward` can add to a gradient that is already there.

    @property
    def results(self) -> tuple[Value, ...]:
        """What `forward` always writes."""
        return (self.out,)

    @property
    def saved(self) -> tuple[Value, ...]:
        """What `backward` reads."""
        return ()

    def forward(self, rows: Rows) -> None:
        raise NotImplementedError

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        raise NotImplementedError

    def _add_residual(self, rows: Rows) -> None:
        """For a kernel that takes none."""
        if self.residual:
            rows.kernels.scale(rows[self.residual], 1.0, rows[self.out], accumulate=True)


@dataclass(eq=False)
class Linear(Op):
    weight: Weight
    bias: Tensor | None

    def forward(self, rows: Rows) -> None:
        residual = rows[self.residual] if self.residual else None
        rows.kernels.linear(rows[self.inputs[0]], self.weight, rows[self.out], self.bias, residual)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        rows.kernels.linear_backward(grad, self.weight, *targets[0])


@dataclass(eq=False)
class Scale(Op):
    factor: float

    def forward(self, rows: Rows) -> None:
        rows.kernels.scale(rows[self.inputs[0]], self.factor, rows[self.out])

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        rows.kernels.scale(grad, self.factor, *targets[0])


@dataclass(eq=False)
class RMSNorm(Op):
    weight: Tensor
    eps: float
    offset: float

    @property
    def saved(self) -> tuple[Value, ...]:
        return self.inputs

    def forward(self, rows: Rows) -> None:
        rows.kernels.rms_norm(rows[self.inputs[0]], self.weight, self.eps, rows[self.out], self.offset)
        self._add_residual(rows)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        out, accumulate = targets[0]
        x = rows[self.inputs[0]]
        rows.kernels.rms_norm_backward(grad, x, self.weight, self.eps, out, accumulate, self.offset)


@dataclass(eq=False)
class Rope(Op):
    """It has no inputs: it rotates `out` in place, and its backward rotates that gradient back."""

    columns: slice  # Of a row's angles.
    head_size: int

    def forward(self, rows: Rows) -> None:
        rows.kernels.rope(rows[self.out], *rows.angles(self.columns), head_size=self.head_size)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        rows.kernels.rope(grad, *rows.angles(self.columns), inverse=True, head_size=self.head_size)


@dataclass(eq=False)
class Columns(Op):
    """The same run of columns from each group of its input."""

    groups: int
    start: int

    def forward(self, rows: Rows) -> None:
        rows.kernels.copy_columns(
            self._grouped(rows[self.inputs[0]]), self.start, self._grouped(rows[self.out])
        )

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        out, accumulate = targets[0]
        rows.kernels.copy_columns(self._grouped(grad), -self.start, self._grouped(out), accumulate)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.groups, -1))


@dataclass(eq=False)
class Multiply(Op):
    """Its inputs are the gate and the value. A narrower gate has one entry for each group of columns."""

    sigmoid: bool

    can_accumulate = False

    @property
    def saved(self) -> tuple[Value, ...]:
        return self.inputs

    def forward(self, rows: Rows) -> None:
        gate, x = self.inputs
        rows.kernels.multiply(rows[gate], rows[x], rows[self.out], self.sigmoid)
        self._add_residual(rows)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        (gate, x), (d_gate, dx) = self.inputs, targets
        rows.kernels.multiply_backward(grad, rows[gate], rows[x], d_gate.tensor, dx.tensor, self.sigmoid)


@dataclass(eq=False)
class GatedActivation(Op):
    """Its inputs are the gate and the value."""

    kernel: str  # "swiglu" or "geglu".

    can_accumulate = False

    @property
    def saved(self) -> tuple[Value, ...]:
        return self.inputs

    def forward(self, rows: Rows) -> None:
        gate, up = self.inputs
        getattr(rows.kernels, self.kernel)(rows[gate], rows[up], rows[self.out])

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        (gate, up), (d_gate, d_up) = self.inputs, targets
        getattr(rows.kernels, f"{self.kernel}_backward")(
            grad, rows[gate], rows[up], d_gate.tensor, d_up.tensor
        )


@dataclass(eq=False)
class RouteAttention(Op):
    """Its inputs are a row's query, key and value. Its backward also yields the effects."""

    routes: Value
    stats: Value
    layer: int
    cached_layer: int  # The layer whose keys and values it reads, which is its own unless it shares them.
    head_size: int
    scale: float
    window: int
    softcap: float

    can_accumulate = False

    @property
    def saved(self) -> tuple[Value, ...]:
        return (*self.inputs, self.routes, self.stats)

    def forward(self, rows: Rows) -> None:
        routes, stats = self._softmax(rows) if rows.splits else (None, None)
        inputs, out = rows.attention(self), self.by_head(rows, rows[self.out])
        if self.cached_layer == self.layer:
            k, v = inputs.k.flatten(0, 1), inputs.v.flatten(0, 1)
            rows.kernels.store_entries(k, v, inputs.keys, inputs.values, *rows.seen_places)
        rows.kernels.attention(inputs, out, routes, stats, rows.seats)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        routes, stats = self._softmax(rows)
        dq, dk, dv = (self.by_head(rows, target.tensor) for target in targets)
        inputs, grad, effects = rows.attention(self), self.by_head(rows, grad), rows.effects(self.layer)
        rows.kernels.attention_backward(inputs, grad, routes, stats, effects, dq, dk, dv, rows.seats)

    def by_head(self, rows: Rows, x: Tensor) -> Tensor:
        return rows.batched(x, -1, self.head_size)

    def _softmax(self, rows: Rows) -> tuple[Tensor, Tensor]:
        return rows.batched(rows[self.routes], -1, 2, self.head_size), rows.batched(rows[self.stats], -1, 2)

"""The operations of a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crg_kernels.runtime.fused.operations import Op, Rows, Target, Value


@dataclass(eq=False)
class ChooseExperts(Op):
    """From the router's scores to the weights of the chosen experts."""

    chosen: Value
    scales: Tensor | None

    can_accumulate = False

    @property
    def results(self) -> tuple[Value, ...]:
        return self.out, self.chosen

    @property
    def saved(self) -> tuple[Value, ...]:
        return (*self.inputs, self.chosen)

    def forward(self, rows: Rows) -> None:
        chosen = _indices(rows, self.chosen)
        rows.kernels.choose_experts(rows[self.inputs[0]], self.scales, chosen, rows[self.out])

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        scores, chosen = rows[self.inputs[0]], _indices(rows, self.chosen)
        rows.kernels.choose_experts_backward(grad, scores, self.scales, chosen, targets[0].tensor)


@dataclass(eq=False)
class ExpertLinear(Op):
    """Its input and its result each hold a vector for every choice, or a single one for all."""

    chosen: Value
    weight: Tensor  # [expert, O, I]

    @property
    def saved(self) -> tuple[Value, ...]:
        return (self.chosen,)

    def forward(self, rows: Rows) -> None:
        x, out = self._by_choice(rows[self.inputs[0]], rows[self.out])
        rows.kernels.expert_linear(x, self.weight, _indices(rows, self.chosen), out)
        self._add_residual(rows)

    def backward(self, rows: Rows, grad: Tensor, targets: Sequence[Target]) -> None:
        dx, grad = self._by_choice(targets[0].tensor, grad)
        chosen = _indices(rows, self.chosen)
        rows.kernels.expert_linear_backward(grad, self.weight, chosen, dx, targets[0].accumulate)

    def _by_choice(self, x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        _, outputs, inputs = self.weight.shape
        return x.unflatten(1, (-1, inputs)), out.unflatten(1, (-1, outputs))


def _indices(rows: Rows, chosen: Value) -> Tensor:
    """They lie among a tape's fp32 values, which are only ever copied."""
    return rows[chosen].view(torch.int32)[:, : chosen.width]

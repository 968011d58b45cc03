"""Derives the backward pass from a graph's operations."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from crg_kernels.runtime.fused.operations import Op, RouteAttention, Rows, Target, Value


def differentiated(ops: Sequence[Op]) -> list[Op]:
    """The attention among these, and all that depends on it. No gate's gradient passes through the rest."""
    reached: set[Value | None] = set()
    found = []
    for op in ops:
        if isinstance(op, RouteAttention) or not reached.isdisjoint((*op.inputs, op.out, op.residual)):
            reached.add(op.out)
            found.append(op)
    return found


class Backward:
    """From `last_gradient`, that of the last output, which it leaves intact. `new_buffer` takes a width."""

    def __init__(self, ops: Sequence[Op], last_gradient: Tensor, new_buffer: Callable[[int], Tensor]) -> None:
        self._ops = list(reversed(ops))
        self._wanted = {op.out for op in ops}
        self.gradients = {ops[-1].out: last_gradient}  # Those of attention's outputs outlast a pass.
        widest = max(value.width for op in ops for value in op.inputs)
        self._spare = [new_buffer(widest) for _ in range(max(len(op.inputs) for op in ops))]
        free: dict[int, list[Tensor]] = defaultdict(list)
        lasting = {op.out for op in ops if isinstance(op, RouteAttention)}
        for op in self._ops:
            for value in op.inputs:
                if value in self._wanted and value not in self.gradients:
                    reuses = free[value.width] and value not in lasting
                    self.gradients[value] = free[value.width].pop() if reuses else new_buffer(value.width)
            if op.residual in self._wanted and op.residual not in self.gradients:
                self.gradients[op.residual] = self.gradients[op.out]  # They are equal so far.
            elif op.inputs and op.out not in lasting and self.gradients[op.out] is not last_gradient:
                free[op.out.width].append(self.gradients[op.out])

    def run(self, rows: Rows, count: int) -> None:
        written: set[Value] = set()
        for op in self._ops:
            grad = self.gradients[op.out][:count]
            if isinstance(op, RouteAttention) or not op.inputs or not self._wanted.isdisjoint(op.inputs):
                self._through(op, rows, grad, written)
            if op.residual in self._wanted:
                if op.residual in written:
                    rows.kernels.scale(grad, 1.0, self.gradients[op.residual][:count], accumulate=True)
                written.add(op.residual)

    def _through(self, op: Op, rows: Rows, grad: Tensor, written: set[Value]) -> None:
        """A gradient goes to a spare buffer if it is unwanted, or must be added and the kernel cannot add."""
        count, targets, to_add = len(grad), [], []
        for value, spare in zip(op.inputs, self._spare, strict=False):
            target = Target(spare[:count, : value.width], accumulate=False)
            if value in written and not op.can_accumulate:
                to_add.append((target.tensor, self.gradients[value][:count]))
            elif value in self._wanted:
                target = Target(self.gradients[value][:count], accumulate=value in written)
                written.add(value)
            targets.append(target)
        op.backward(rows, grad, targets)
        for part, total in to_add:
            rows.kernels.scale(part, 1.0, total, accumulate=True)

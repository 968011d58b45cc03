"""Buffers that hold the values of some rows."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels.ops.indices import RowIndex
from crg_kernels.ops.precision import wide_dtype
from crg_kernels.runtime.fused.operations import Value

_ROW_ALIGNMENT = 64  # In elements.


class Tape:
    """Values side by side, in the order given, so that a few copies move a whole row."""

    def __init__(self, values: Iterable[Value], rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self.starts: dict[Value, int] = {}
        widths = {False: 0, True: 0}
        for value in values:
            self.starts[value] = widths[value.is_fp32]
            widths[value.is_fp32] += value.width
        self._buffers = {
            is_fp32: torch.zeros(
                (rows, math.ceil(width / _ROW_ALIGNMENT) * _ROW_ALIGNMENT),
                dtype=wide_dtype(dtype) if is_fp32 else dtype,
                device=device,
            )
            for is_fp32, width in widths.items()
        }

    def __getitem__(self, value: Value) -> Tensor:
        return self.joined([value])

    def joined(self, neighbours: Sequence[Value]) -> Tensor:
        """[rows, their total width]."""
        first, last = neighbours[0], neighbours[-1]
        return self._buffers[first.is_fp32][:, self.starts[first] : self.starts[last] + last.width]

    def are_neighbours(self, left: Value, right: Value) -> bool:
        return left.is_fp32 == right.is_fp32 and self.starts[left] + left.width == self.starts[right]


class Copier(NamedTuple):
    """Copies some values from one tape to another."""

    pairs: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, values: Iterable[Value], source: Tape, target: Tape) -> "Copier":
        runs: list[list[Value]] = []
        for value in sorted(values, key=lambda value: (value.is_fp32, source.starts[value])):
            if runs and all(tape.are_neighbours(runs[-1][-1], value) for tape in (source, target)):
                runs[-1].append(value)
            else:
                runs.append([value])
        return cls([(source.joined(run), target.joined(run)) for run in runs])

    def copy(self, source_rows: RowIndex, target_rows: slice) -> None:
        for source, target in self.pairs:
            target[target_rows] = source[source_rows]

"""The forms in which a linear layer's weight [O, I] may lie. The quantised ones are bitsandbytes'.

`dense()` is the fp32 matrix that one stands for.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NESTED_BLOCK = 256


class Int8Weight(NamedTuple):
    levels: Tensor  # [O, I] int8
    absmax: Tensor  # [O] fp32: what a level of 127 stands for.
    dtype: torch.dtype  # The model's. If that has 16 bits, a kernel may round its operands to 15.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    def dense(self) -> Tensor:
        return self.levels * (self.absmax / 127)[:, None]


class NestedAbsmax(NamedTuple):
    """How to read an absmax that is itself quantised, in runs of NESTED_BLOCK."""

    code: Tensor  # [256] fp32
    absmax: Tensor  # [run] fp32
    offset: Tensor  # [1]

    def decode(self, levels: Tensor) -> Tensor:
        by_level = self.absmax.repeat_interleave(NESTED_BLOCK)[: levels.numel()].view(levels.shape)
        return _looked_up(self.code, levels) * by_level + self.offset


class FourBitWeight(NamedTuple):
    """A weight is its level's entry in `code`, times its block's absmax."""

    levels: Tensor  # [O, block, block size / 2] uint8: two neighbours a byte, the first in the high half.
    code: Tensor  # [16] fp32
    absmax: Tensor  # [O, block] fp32, or uint8 if it is nested.
    nested: NestedAbsmax | None
    dtype: torch.dtype  # As in Int8Weight.

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, blocks, pairs = self.levels.shape
        return outputs, 2 * blocks * pairs

    def dense(self) -> Tensor:
        levels = torch.stack([self.levels >> 4, self.levels & 15], -1).flatten(2)
        absmax = self.nested.decode(self.absmax) if self.nested else self.absmax
        return (_looked_up(self.code, levels) * absmax[..., None]).flatten(1)


class RepackedWeight(NamedTuple):
    """A 4-bit weight as bitsandbytes rearranges it on a CPU with AVX512-BF16.

    Of 32 rows and 2 columns, the low halves of 32 bytes hold the first 16 rows, and the high ones the rest.
    """

    levels: Tensor  # [O / 32, block, block size / 2, 32] uint8
    code: Tensor  # [16] fp32
    absmax: Tensor  # [block, O], of any floating-point dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        panels, blocks, pairs, rows = self.levels.shape
        return panels * rows, 2 * blocks * pairs

    def dense(self) -> Tensor:
        levels = torch.cat([self.levels & 15, self.levels >> 4], -1).unflatten(-1, (-1, 2))
        levels = levels.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(2)
        return (_looked_up(self.code, levels) * self.absmax.T[..., None]).flatten(1)


def _looked_up(code: Tensor, levels: Tensor) -> Tensor:
    return code.index_select(0, levels.flatten().int()).view(levels.shape)


QuantisedWeight = Int8Weight | FourBitWeight | RepackedWeight
Weight = Tensor | QuantisedWeight

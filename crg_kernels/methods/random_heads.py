"""The control for gating: the paper's gate values, on heads that are drawn at random."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crg_kernels.methods.base import Position, seeded_generator
from crg_kernels.methods.gating import HeadGating
from crg_kernels.methods.settings import Count, Share


class RandomHeads(HeadGating):
    name = "random-heads"
    needs_effects = False

    share: Share = 0.1  # Each head's chance of being gated, at each step.
    seed: Count = 0

    def gates_at(self, positions: Sequence[Position], effects: Tensor) -> Tensor:
        shape = (3, *effects.shape[1:3])
        generators = (seeded_generator(self.seed, x.request_id, x.step) for x in positions)
        draws = [torch.rand(shape, generator=generator) for generator in generators]
        lottery, conflict, rank = torch.stack(draws, 1)
        ranges = torch.tensor([bounds for bounds in (self.conflict_a, self.conflict_b) if bounds])
        g_min, g_max = ranges[(conflict * len(ranges)).long()].unbind(-1)
        drawn_gates = g_min + (g_max - g_min) * (self.gamma * rank.log()).exp()
        text_gates = torch.where(lottery < self.share, drawn_gates, 1)
        return torch.stack([torch.ones_like(text_gates), text_gates], -1).to(effects)

"""The control for gating: the paper's gate values on heads that are drawn at random."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from crg_kernels.decoding.variant import Variant
from crg_kernels.jobs.method import Method, Request
from crg_kernels.models.anatomy import Anatomy

_TRIALS, _CLOSE = 6, 0.05


@dataclass(frozen=True)
class RandomHeads(Method):
    share: float = 0.0  # Each head's chance of being gated, at each step.

    def variant(self, anatomy: Anatomy, requests: Sequence[Request]) -> Variant:
        config = self.config
        shape = (3, len(anatomy.gated_layers(config)), anatomy.heads)
        ranges = torch.tensor([bounds for bounds in (config.conflict_a, config.conflict_b) if bounds])

        def gates(step: int) -> Tensor:
            draws = [torch.rand(shape, generator=self.generator(request.id, step)) for request in requests]
            chosen, kind, rank = torch.stack(draws, 1)
            least, most = ranges[(kind * len(ranges)).long()].unbind(-1)
            return torch.where(chosen < self.share, least + (most - least) * rank**config.gamma, 1)

        return Variant(gates=gates)

    def matched(self, target: float, changed_by: Callable[[Method], float]) -> "RandomHeads":
        """With the share of heads at which `changed_by` comes nearest to `target`."""
        measure = cache(lambda share: changed_by(replace(self, share=share)))
        tried, low, high, share = list[float](), 0.0, 1.0, 0.5
        while target and len(tried) < _TRIALS and share not in tried:
            tried.append(share)
            if abs(measure(share) - target) <= _CLOSE * target:
                break
            low, high = (share, high) if measure(share) < target else (low, share)
            guess = share * target / max(measure(share), target / 4)  # Changes grow about in proportion.
            share = round(min(guess, 1.0) if low < guess < high or high == 1 < guess else (low + high) / 2, 4)
        return replace(self, share=min(tried, key=lambda share: abs(measure(share) - target), default=0.0))

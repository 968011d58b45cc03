"""The backward pass of decoding: from an objective on the logits to the routes' effects on it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels import meter
from crg_kernels.ops.indices import on_host
from crg_kernels.ops.replays import replayed
from crg_kernels.runtime.interface import Decoder

_LOSS_SCALE = 64.0  # Keeps an fp16 backward pass clear of both underflow and overflow.


class Measured(NamedTuple):
    """(Δvis, Δtxt) as two factors, since those of a near-certain token underflow."""

    direction: Tensor  # [row, layer, head, 2]
    factor: Tensor  # [row, 1, 1, 1]

    @property
    def effects(self) -> Tensor:
        return self.direction * self.factor

    def visual_shares(self, layers: slice) -> Tensor:
        """Each head's |Δvis| over all |Δvis| + |Δtxt| in these layers. They sum to the grounding."""
        sizes = self.direction[:, layers].abs()
        return sizes[..., 0] / sizes.sum((1, 2, 3)).clamp(min=1e-30)[:, None, None]


def measure(
    decoder: Decoder, logits: Tensor | list[Tensor], objectives: Sequence[tuple[int, ...]]
) -> Measured:
    """For the decoder's pending rows. An objective is as `Method.objective_tokens` gives it."""
    meter.count(upper_sweeps=1)
    with meter.phase("gradient"):
        tokens = on_host([objective[0] for objective in objectives])
        gradient, factor = replayed(token_gradient, token_gradient, logits, tokens)
        for row, objective in enumerate(objectives):
            if len(objective) == 2:  # In a difference of log-probabilities, the softmax cancels.
                gradient[row].zero_()
                gradient[row, objective[0]].fill_(_LOSS_SCALE)
                gradient[row, objective[1]].fill_(-_LOSS_SCALE)
                factor[row].fill_(1 / _LOSS_SCALE)
        return Measured(decoder.effects(gradient), factor[..., None, None])


def token_gradient(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of log p(token) with respect to logits [row, V], as a direction and a factor [row, 1].

    It is (1 - p) * (one-hot - softmax over the other tokens). The first term vanishes for a near-certain
    token, so it stays out of the backward pass. Unlike `sum` and `sigmoid`, the ops here round a row
    alike whatever rows are beside it.
    """
    index = tokens[:, None]
    others = logits.scatter(1, index, -torch.inf)
    weights = others.softmax(1)
    others_logsumexp = others.amax(1, keepdim=True) - weights.amax(1, keepdim=True).log()
    one_minus_p = 1 / (1 + (logits.gather(1, index) - others_logsumexp).exp())
    direction = weights.mul_(-_LOSS_SCALE).scatter_(1, index, _LOSS_SCALE)
    return direction, one_minus_p / _LOSS_SCALE

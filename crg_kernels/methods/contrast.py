"""Route contrast: it demotes a new word that is as likely with the visual routes off."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from crg_kernels.methods.base import PLAUSIBLE, Position, plausible
from crg_kernels.methods.blind import BlindForward
from crg_kernels.methods.settings import Strength
from crg_kernels.ops.indices import token_table
from crg_kernels.ops.replays import replayed
from crg_kernels.text.words import is_new_content_word

_HORIZON = 128  # Later on, few new words are grounded, and demoting them drives the model into loops.


class RouteContrast(BlindForward):
    name = "contrast"
    margin = reach = -math.log(PLAUSIBLE)

    contrast: Strength = 3.0
    evidence: Strength = 0.75  # The nats that a content word must owe to the visual routes.

    @property
    def needs_gated_forward(self) -> bool:
        return self.contrast > 0

    def acts(self, position: Position) -> bool:
        vocabulary, token = position.vocabulary, position.likeliest
        has_plausible_runner_up = position.lead <= -math.log(PLAUSIBLE)
        return (
            position.step < _HORIZON
            and has_plausible_runner_up
            and vocabulary.opens_content(token)
            and is_new_content_word(vocabulary.word(token), position.state)
        )

    def combine(self, position: Position, gated_logits: Tensor) -> Tensor:
        logits = position.logits
        opens_content = position.vocabulary.content_mask(len(logits), logits.device)
        tokens = token_table([[position.likeliest, *_earlier_followers(position)]])
        key = (RouteContrast, self.contrast, self.evidence)
        return replayed(key, self._contrasted, logits[None], gated_logits[None], opens_content[None], tokens)[
            0
        ]

    def _contrasted(
        self, logits: Tensor, gated_logits: Tensor, opens_content: Tensor, tokens: Tensor
    ) -> Tensor:
        """`tokens` are the likeliest, and then those that would repeat a pair."""
        evidence = logits.log_softmax(-1) - gated_logits.log_softmax(-1)
        loss = self.contrast * (self.evidence - evidence).clamp(min=0) * opens_content
        # A token that repeats a pair gains nothing on the likeliest, or the model would escape into a loop.
        losses = loss.gather(-1, tokens)
        loss.scatter_(-1, tokens, losses.maximum(losses[:, :1]))
        # The plausible tokens share out their old total probability, and all others keep theirs.
        is_plausible = plausible(logits)
        kept = logits.masked_fill(~is_plausible, -torch.inf)
        shared_out = (kept - loss).log_softmax(-1) + kept.logsumexp(-1, keepdim=True)
        return torch.where(is_plausible, shared_out, logits)


def _earlier_followers(position: Position) -> list[int]:
    """The tokens that have already come after the latest one."""
    tokens = position.prompt + position.answer
    followers = {second for first, second in pairwise(tokens) if first == tokens[-1]}
    return [token for token in followers if token < len(position.logits)]  # A placeholder may have no logit.

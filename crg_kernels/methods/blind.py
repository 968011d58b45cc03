"""What the methods share that compare a token's probability with the visual routes on and off."""

from typing import Any

import torch
from torch import Tensor

from crg_kernels.methods.base import Method, Position
from crg_kernels.models.vocabulary import Vocabulary


class BlindForward(Method):
    """Its gated forward is blind in the upper layers. Its state is the set of words used so far."""

    needs_effects = False

    def default_layers(self, model_config: Any) -> tuple[int, int]:
        count = model_config.get_text_config(decoder=True).num_hidden_layers
        return count // 2, count - 1

    def prepare(self, vocabulary: Vocabulary) -> None:
        vocabulary.load()

    def start(self, prompt: tuple[int, ...], vocabulary: Vocabulary) -> frozenset[str]:
        return frozenset(vocabulary.word(token) for token in set(prompt))

    def advance(self, position: Position, token: int) -> frozenset[str]:
        return position.state | {position.vocabulary.word(token)}

    def gates(self, effects: Tensor) -> Tensor:
        gates = torch.ones_like(effects)
        gates[..., 0].zero_()
        return gates

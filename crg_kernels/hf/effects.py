"""The route effects on the next token."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from crg_kernels import gating
from crg_kernels.config import CRGConfig
from crg_kernels.hf.generate import GREEDY, Gating, gated_generate
from crg_kernels.hf.switch import config_of
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.vocabulary import Vocabulary

_ONE_GREEDY_STEP = GREEDY | {"max_new_tokens": 1, "output_routes": True}


@dataclass
class Effects:
    """As [batch, layer, head], over every attention layer."""

    layers: tuple[int, ...]  # The decoder layer at each index of the layer dimension.
    visual: Tensor  # Δvis
    text: Tensor  # Δtxt
    token: Tensor  # [batch]: the likeliest next token.

    @property
    def vri(self) -> Tensor:
        return gating.vri(self.visual, self.text)


def effects(model: Any, *, config: CRGConfig | None = None, processor: Any = None, **inputs: Any) -> Effects:
    """Δvis and Δtxt for the likeliest token after `inputs`. A cache among them is advanced, as by a forward.

    The objective, backend and decoder come from `config`, or else from `enable` if the model is enabled.
    """
    anatomy = Anatomy(model)
    config = (config or config_of(model) or CRGConfig()).replace(
        layers=(0, len(anatomy.layers) - 1), max_heads=0
    )
    plain = Gating(config, Vocabulary(config, anatomy.model, processor), plain=True)
    inputs.pop("return_dict", None)
    routes = gated_generate(anatomy.model, plain, (), inputs | _ONE_GREEDY_STEP).routes
    return Effects(routes.layers, routes.visual[:, 0], routes.text[:, 0], routes.proposals[:, 0])

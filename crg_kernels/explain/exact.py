"""Exact do-effects: what the objective loses when one route of one head is switched off."""

from collections.abc import Iterable
from itertools import groupby, product
from typing import Any

import torch
from torch import Tensor

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.explain.forcing import ROWS
from crg_kernels.hf.direct import decoding
from crg_kernels.hf.effects import Effects
from crg_kernels.hf.switch import config_of
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime.interface import Needs


def exact_effects(
    model: Any,
    *,
    heads: Iterable[tuple[int, int]] | None = None,
    config: CRGConfig | None = None,
    processor: Any = None,
    **inputs: Any,
) -> Effects:
    """ℓ(1,1) - ℓ(0,1) and ℓ(1,1) - ℓ(1,0), of which `effects` gives the first-order estimates.

    `heads` lists (decoder layer, head) pairs, by default all. The others' entries are NaN.
    """
    anatomy = Anatomy(model)
    config = (config or config_of(model) or CRGConfig()).replace(max_heads=0)
    yes_no = Vocabulary(config, anatomy.model, processor).yes_no
    layers = tuple(anatomy.attention)
    every = set(product(layers, range(anatomy.heads)))
    chosen = every if heads is None else {(int(layer), int(head)) for layer, head in heads}
    if strays := chosen - every:
        raise InputError(
            f"There is no head {min(strays)}: "
            f"the attention layers are {list(layers)}, with {anatomy.heads} heads each."
        )
    rows = max(ROWS // len(inputs.get("input_ids", "-")), 1)
    with decoding(anatomy, config, inputs, Needs(layers, config.backend, depth=rows)) as decoder:
        logits = decoder.probe(None)
        token = logits.argmax(-1)

        def objective(logits: Tensor) -> Tensor:
            if yes_no:
                return logits[..., yes_no[0]].double() - logits[..., yes_no[1]]
            index = token[:, None].expand(*logits.shape[:-1], 1)
            rest = logits.scatter(-1, index, -torch.inf).logsumexp(-1)  # Exact even where p rounds to 1.
            return torch.nn.functional.logsigmoid((logits.gather(-1, index)[..., 0] - rest).double())

        base = objective(logits)
        found = logits.new_full((len(logits), len(layers), anatomy.heads, 2), torch.nan)
        for layer, pairs in groupby(sorted(chosen), lambda pair: pair[0]):  # A sweep starts at its layer.
            index = layers.index(layer)
            for part in torch.tensor([(head, route) for _, head in pairs for route in (0, 1)]).split(rows):
                gates = found.new_ones((len(part), *found.shape))
                gates[torch.arange(len(part)), :, index, part[:, 0], part[:, 1]] = 0
                drops = base - objective(decoder.intervene(gates, index))
                found[:, index, part[:, 0], part[:, 1]] = drops.T.to(found.dtype)
    return Effects(layers, found[..., 0], found[..., 1], token)

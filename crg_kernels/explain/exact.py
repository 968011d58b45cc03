"""Exact do-effects: what the objective loses when one route of one head is switched off."""

from collections.abc import Iterable
from itertools import groupby, product
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.explain.forcing import ROWS
from crg_kernels.hf.effects import Effects
from crg_kernels.hf.switch import config_for
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prompt import prompt_of
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime.engine import open_decoder
from crg_kernels.runtime.interface import DecoderSpec, probe_prompt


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
    config = config_for(model, config)
    yes_no = Vocabulary(anatomy.model, processor).yes_no() if config.objective == "yes_no" else None
    layers = tuple(anatomy.attention)
    every = set(product(layers, range(anatomy.heads)))
    chosen = every if heads is None else {(int(layer), int(head)) for layer, head in heads}
    if strays := chosen - every:
        raise InputError(
            f"There is no head {min(strays)}: "
            f"the attention layers are {list(layers)}, with {anatomy.heads} heads each."
        )
    prompt = prompt_of(anatomy, inputs)
    batch = len(prompt.kinds)
    at_once = max(ROWS // batch, 1)  # Routes that are switched off in one sweep, each for the whole batch.
    spec = DecoderSpec(
        layers,
        config.backend,
        config.decoder,
        seats=batch,
        probes=batch,
        pending=at_once * batch,
        in_fp32=True,
    )
    with open_decoder(anatomy, spec) as decoder:
        logits = probe_prompt(decoder, prompt)
        token = logits.argmax(-1)
        ungated = _objective(logits, token, yes_no)
        found = logits.new_full((batch, len(layers), anatomy.heads, 2), torch.nan)
        for layer, pairs in groupby(sorted(chosen), itemgetter(0)):  # A sweep starts at its layer.
            index = layers.index(layer)
            routes = torch.tensor([(head, route) for _, head in pairs for route in (0, 1)])
            for some_routes in routes.split(at_once):
                head, route = some_routes.unbind(1)
                gates = found.new_ones((len(head), *found.shape))
                gates[torch.arange(len(head)), :, index, head, route] = 0
                gated = decoder.sweep([], [*range(batch)] * len(head), gates.flatten(0, 1), skip=index)
                drops = ungated - _objective(gated.unflatten(0, (len(head), batch)), token, yes_no)
                found[:, index, head, route] = drops.T.to(found.dtype)
    return Effects(layers, found[..., 0], found[..., 1], token)


def _objective(logits: Tensor, token: Tensor, yes_no: tuple[int, int] | None) -> Tensor:
    """ℓ [..., batch] in fp64."""
    if yes_no:
        return logits[..., yes_no[0]].double() - logits[..., yes_no[1]]
    index = token[:, None].expand(*logits.shape[:-1], 1)
    others = logits.scatter(-1, index, -torch.inf).logsumexp(-1)  # Exact even where p rounds to 1.
    return torch.nn.functional.logsigmoid((logits.gather(-1, index)[..., 0] - others).double())

"""Teacher forcing: the route effects on each token of a given answer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crg_kernels import gating
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.measure import measure
from crg_kernels.errors import InputError, NumericalError
from crg_kernels.hf.direct import decoding
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prompt import PER_TOKEN
from crg_kernels.ops.contract import visual_sources
from crg_kernels.runtime.engine import engine_of
from crg_kernels.runtime.fused import FusedDecoder
from crg_kernels.runtime.interface import Decoder, Needs

ROWS = 64  # In one sweep.
_CANDIDATES = 5


class Forced(NamedTuple):
    """Each has an entry for every position, and is on the CPU."""

    effects: Tensor  # [layer, head, 2], in every attention layer.
    shares: Tensor  # [scored layer, head]
    chance: Tensor  # The token's probability.
    best_chances: Tensor  # Those of the likeliest tokens,
    best: Tensor  # and the tokens.
    attention: Tensor  # VAR [layer, head]. Like the next, it is empty unless asked for.
    sources: Tensor  # [visual key]: α_j⟨G, v_j⟩, summed over the scored layers' heads.


def candidates(logits: Tensor) -> tuple[Tensor, Tensor]:
    return logits.softmax(-1).topk(min(_CANDIDATES, logits.shape[-1]))


def force(
    anatomy: Anatomy,
    config: CRGConfig,
    inputs: Mapping[str, Any],
    answer: Sequence[int],
    positions: Sequence[int] | None = None,
    attention: bool = False,
    layers: tuple[int, ...] | None = None,
) -> Forced:
    """For one prompt, at the rising `positions` of its answer, or at all. `layers` include the scored."""
    ids = inputs.get("input_ids")
    if ids is None or len(ids) != 1:
        raise InputError("The inputs must be what the processor returned for a single prompt.")
    if not len(answer):
        raise InputError("The answer is empty.")
    tokens, layers = ids.new_tensor(answer), layers or anatomy.scored_layers
    scored, keys, parts = slice(-len(anatomy.scored_layers), None), int(anatomy.is_visual(ids).sum()), []
    for decoder, steps, logits in _sweeps(
        anatomy, config, inputs, tokens, positions or range(len(answer)), layers
    ):
        chosen = tokens[steps, None]
        directions, factor = (x[:, 0] for x in measure(decoder, list(logits), list(chosen)))
        if not directions.isfinite().all():
            raise NumericalError("The model gave non-finite route effects. Load it in bfloat16 or float32.")
        masses = sources = directions.new_empty((len(steps), 0))
        if attention:
            pairs = [_sources(*layer, keys) for layer in decoder.attention()]
            masses, sources = (
                torch.stack([x for x, _ in pairs], 1),
                torch.stack([x for _, x in pairs[scored]]).sum(0),
            )
            sources = sources.to(factor.device) * factor[:, 0, 0]
        chance = logits[:, 0].softmax(-1).gather(1, chosen)[:, 0]
        shares = gating.visual_shares(directions[:, scored])
        parts.append((directions * factor, shares, chance, *candidates(logits[:, 0]), masses, sources))
    return Forced._make(torch.cat(x).cpu() for x in zip(*parts, strict=True))


def _sources(inputs: Any, gradient: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        mass, effects = visual_sources(inputs, gradient)
    seen = effects[0].sum(1)[:, inputs.kinds[0] > 0].cpu()
    return mass[0].cpu(), F.pad(seen, (keys - seen.shape[1], 0))  # A sliding layer has lost the first keys.


def _sweeps(
    anatomy: Anatomy,
    config: CRGConfig,
    inputs: Mapping[str, Any],
    tokens: Tensor,
    positions: Sequence[int],
    layers: tuple[int, ...],
) -> Iterator[tuple[Decoder, list[int], Tensor]]:
    """The decoder with some of the positions pending, which those are, and their logits [n, 1, V].

    The fused decoder takes many positions in a sweep, and the general one takes one.
    """
    length = positions[-1] + 1
    # An image token that the model wrote counts as text, which a prefill cannot be told.
    together = (
        engine_of(anatomy.model).fused(anatomy, config) and not anatomy.is_visual(tokens[:length]).any()
    )
    if together:  # The prefill then puts every position's key and value in the cache.
        ids = torch.cat([inputs["input_ids"], tokens[None, : length - 1]], 1)
        inputs = {
            name: F.pad(x, (0, length - 1), value=int(name == "attention_mask")) if name in PER_TOKEN else x
            for name, x in inputs.items()
            if name != "position_ids"
        } | {"input_ids": ids}
    needs = Needs(layers, config.backend, steps=1 if together else length, depth=ROWS if together else 1)
    with decoding(anatomy, config, inputs, needs) as decoder:
        if together and isinstance(decoder, FusedDecoder):
            for start in range(0, len(positions), ROWS):
                steps = list(positions[start : start + ROWS])
                yield decoder, steps, decoder.revisit([step - length + 1 for step in steps])
            return
        for step in range(length):
            logits = decoder.probe(tokens[step - 1 : step] if step else None)
            if step in positions:
                yield decoder, [step], logits[None]
            decoder.accept(1)

"""Making a trace: generate an answer, and then measure every head at each of its tokens."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.explain.calibration import Calibration
from crg_kernels.explain.forcing import candidates, force
from crg_kernels.explain.layout import WHOLE, layout_of
from crg_kernels.explain.scores import Calibrated
from crg_kernels.explain.trace import Candidates, Trace
from crg_kernels.explain.words import read_words
from crg_kernels.hf.generate import GREEDY, Gating, gated_generate
from crg_kernels.hf.switch import config_of
from crg_kernels.inputs.chat import DEFAULT_PROMPT, Chat, require_processor
from crg_kernels.inputs.images import as_shown, load_image
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.features import Features
from crg_kernels.models.vocabulary import Vocabulary, answer_tokens

MOST_TOKENS = 4096
_PHOTO_SIDE = 1024


def inspect(
    model: Any,
    processor: Any,
    image: Image | str | Path,
    prompt: str = DEFAULT_PROMPT,
    *,
    answer: str | None = None,
    max_new_tokens: int = 128,
    one_tile: bool = False,
    config: CRGConfig | None = None,
    calibration: Calibrated = None,
) -> Trace:
    """Trace the greedy answer under `config`, or the given `answer`. The model need not be enabled."""
    anatomy, config = Anatomy(model), config or config_of(model) or CRGConfig()
    model, calibration = anatomy.model, Calibration.of(model, calibration)
    require_processor(processor)
    chat = Chat(model, processor, one_tile)
    tokenizer = processor.tokenizer
    photo, name = (
        (as_shown(image), "") if isinstance(image, Image) else (load_image(Path(image)), Path(image).name)
    )
    tokens = [] if answer is None else answer_tokens(processor, answer)
    if not 0 < (length := max_new_tokens if answer is None else len(tokens)) <= MOST_TOKENS:
        raise InputError(f"A trace holds from 1 to {MOST_TOKENS} tokens, not {length}.")
    inputs = chat.inputs([photo], prompt, length)
    layers = tuple(anatomy.attention)
    output = None
    with Features(anatomy).remembering():
        if answer is None:
            options = GREEDY | {"max_new_tokens": length, "output_routes": True, "output_logits": True}
            gating = Gating(config, Vocabulary(config, model, processor), discards_cache=True)
            output = gated_generate(model, gating, (), {**inputs, **options})
            tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        found = force(anatomy, config, inputs, tokens, attention=True, layers=layers)

    def named(chances: Tensor, best: Tensor) -> Candidates:
        return [
            (_piece(tokenizer, token), x) for token, x in zip(best.tolist(), chances.tolist(), strict=True)
        ]

    visual, text = found.effects.unbind(-1)
    span = [layers.index(layer) for layer in anatomy.gated_layers(config)]
    gates, conflicts = torch.ones_like(visual), torch.zeros_like(visual, dtype=torch.uint8)
    before = list(map(named, found.best_chances, found.best))
    after, proposals, acted = list(before), tokens, [False] * len(tokens)
    helps, hurts = visual[:, span], text[:, span]
    if output is not None:
        routes = output.routes
        helps, hurts, gates[:, span] = (
            x[0].cpu().to(gates) for x in (routes.visual, routes.text, routes.gates)
        )
        proposals, acted = routes.proposals[0].tolist(), routes.acted[0].tolist()
        for step in (step for step, yes in enumerate(acted) if yes):
            after[step] = named(*candidates(output.logits[step][0]))
    conflicts[:, span] = ((helps > 0) & (hurts < 0)).byte() + 2 * ((helps < 0) & (hurts > 0)).byte()

    keys = int(anatomy.is_visual(inputs["input_ids"]).sum())
    layout = layout_of(model.config.model_type, keys, inputs, processor, photo.size)
    photo.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    return Trace(
        model.name_or_path,
        name,
        photo,
        prompt,
        read_words(model, tokenizer, inputs["input_ids"][0], tokens, found.shares, calibration),
        layers,
        visual,
        text,
        found.attention,
        gates,
        conflicts,
        layout and layout.spread(found.sources),
        layout.box if layout else WHOLE,
        [None if a == b else _piece(tokenizer, a) for a, b in zip(proposals, tokens, strict=True)],
        before,
        after,
        [_action(config, yes, int((row < 1).sum())) for yes, row in zip(acted, gates, strict=True)],
    )


def _piece(tokenizer: Any, token: int) -> str:
    """With its leading space, which SentencePiece drops at the start of a text."""
    text, spelling = tokenizer.decode([token]), tokenizer.convert_ids_to_tokens(token) or ""
    return " " + text if spelling.startswith("▁") and not text.startswith(" ") else text


def _action(config: CRGConfig, acted: bool, heads: int) -> str:
    if not acted:
        return "Nothing was gated here."
    if config.contrast:
        return "Route contrast demoted the content words that owe little to the visual routes."
    return f"The text route of {heads} heads was turned down, by their conflicts over the proposed token."

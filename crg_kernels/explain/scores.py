"""Grounding scores, for an answer that was generated or for a given text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.explain.calibration import Calibration
from crg_kernels.explain.forcing import force
from crg_kernels.explain.words import Reading, read_words
from crg_kernels.hf.switch import config_for
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.vocabulary import Vocabulary, answer_tokens

Calibrated = Calibration | str | Path | None


def words(
    model: Any, processor: Any, output: Any, row: int = 0, *, calibration: Calibrated = None
) -> Reading:
    """One row of what `generate(..., return_dict_in_generate=True, output_routes=True)` returned."""
    if getattr(output, "routes", None) is None:
        raise InputError(
            "The output has no routes. Call generate on an enabled model, with return_dict_in_generate=True "
            "and output_routes=True."
        )
    length, ids = int(output.lengths[row]), output.sequences[row]
    start = len(ids) - output.proposals.shape[1]
    tokens, shares = ids[start : start + length].tolist(), output.routes.shares[row, :length]
    tokenizer = getattr(processor, "tokenizer", processor)
    calibration, margins = Calibration.of(model, calibration), output.margins and output.margins[row]
    log_probabilities = output.routes.log_probabilities[row, :length]
    return read_words(model, tokenizer, ids[:start], tokens, shares, log_probabilities, calibration, margins)


def grounding(
    model: Any,
    processor: Any,
    inputs: Mapping[str, Any],
    text: str,
    *,
    config: CRGConfig | None = None,
    calibration: Calibrated = None,
) -> Reading:
    """The scores that `text` would have as the answer to `inputs`, which hold one prompt."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The answer to score must be some text, not {text!r:.40}.")
    calibration, tokens = Calibration.of(model, calibration), answer_tokens(processor, text)
    anatomy = Anatomy(model)
    ask_with = None if calibration else Vocabulary(anatomy.model, processor)
    found, margins = force(anatomy, config_for(model, config), inputs, tokens, ask_with=ask_with)
    tokenizer = getattr(processor, "tokenizer", processor)
    return read_words(
        model,
        tokenizer,
        inputs["input_ids"][0],
        tokens,
        found.shares,
        found.chance.log(),
        calibration,
        margins,
    )

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText

import crg_kernels as crg
from crg_kernels.models.vocabulary import Vocabulary
from tests import checkpoint, checks, tiny

PROCESSOR = checkpoint.processor()
piece = PROCESSOR.tokenizer.convert_tokens_to_ids


@pytest.mark.parametrize(
    ("settings", "step", "gated", "spared"),
    [
        ({}, 0, ["▁dog", "▁the"], ["▁Yes", "No", "▁no", "yes"]),
        ({}, 3, ["▁dog", "▁no"], ["▁Yes", "No"]),
        ({"preset": "paper"}, 0, ["▁Yes", "▁no"], []),
        ({"objective": "yes_no"}, 0, ["▁Yes", "▁No"], []),
        ({"trigger": "first"}, 0, ["▁dog"], ["▁Yes"]),
        ({"trigger": "first"}, 1, [], ["▁dog"]),
        ({"trigger": "content"}, 2, ["▁dog", "red", "7"], ["▁the", "of", ".", "▁", "</s>"]),
        ({"trigger": ["dog"]}, 2, ["▁dog", "dog", "▁Dog"], ["▁cat", "▁"]),
    ],
)
def test_which_proposals_are_gated(settings, step, gated, spared):
    config, vocabulary = crg.CRGConfig(**{"gamma": 0.5} | settings), Vocabulary(tiny.model(), PROCESSOR)
    for word in gated + spared:
        position = SimpleNamespace(step=step, proposal=piece(word), vocabulary=vocabulary)
        assert config.method.acts(position) == (word in gated)
        assert crg.reference.is_gated(step, piece(word), config, PROCESSOR.tokenizer) == (word in gated)


def test_yes_and_no_are_the_pieces_that_the_template_emits():
    assert Vocabulary(tiny.model(), PROCESSOR).yes_no() == (piece("▁Yes"), piece("▁No"))


@pytest.mark.filterwarnings("ignore:objective='yes_no'")
@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize(
    "settings",
    [
        {"preset": None},
        {"objective": "yes_no"},
        {"trigger": "first"},
        {"trigger": "content"},
        {"trigger": ["dog", "a", "k"]},
    ],
    ids=str,
)
def test_variants_equal_the_reference(settings, decoder):
    model, inputs = tiny.model(), tiny.inputs(rows=tiny.PADDED)
    expected = checks.reference(model, inputs, 16, settings, processor=PROCESSOR)
    settings = settings | {"processor": PROCESSOR, "decoder": decoder}
    checks.assert_same(checks.gated(model, inputs, 16, settings), expected)
    assert torch.equal(
        checks.gated(model, inputs, 16, settings, output_routes=False).sequences, expected.sequences
    )


def test_by_default_a_proposed_yes_is_the_stock_models(checkpoint_folder):
    model, inputs = AutoModelForImageTextToText.from_pretrained(checkpoint_folder), tiny.inputs()
    options = {"sequence_bias": [[[piece("▁Yes")], 100.0]]}
    spared = checks.gated(
        model, inputs, 1, {"preset": None, "processor": None}, **options
    )  # The tokenizer is the checkpoint's.
    assert (spared.routes.gates == 1).all()
    assert checks.relative_error(spared.logits[0], checks.stock(model, inputs, 1).logits[0]) < 1e-5
    assert (checks.gated(model, inputs, 1, **options).routes.gates < 1).any()


def test_unlikely_yes_and_no_are_reported():
    with pytest.warns(crg.CRGWarning, match="hold only"):
        checks.gated(tiny.model(), tiny.inputs(), 1, {"objective": "yes_no", "processor": PROCESSOR})


def test_a_missing_tokenizer_is_explained(tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path)
    for without in (model, AutoModelForImageTextToText.from_pretrained(tmp_path)):
        with pytest.raises(crg.InputError, match="Pass processor="):
            crg.enable(without)

import dataclasses

import pytest
import torch

import crg_kernels as crg
from crg_kernels.explain.forcing import force
from crg_kernels.explain.words import read_words
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.vocabulary import answer_tokens
from tests import checkpoint, checks, tiny

PROCESSOR = checkpoint.processor()
FAMILIES = ["llava", "qwen2_5_vl", "idefics3", "gemma3", "qwen3_5"]


@pytest.mark.parametrize("name", FAMILIES)
def test_grounding_is_that_of_the_emitted_token_and_teacher_forcing_agrees(name):
    model, inputs = tiny.model(name), tiny.inputs(name)
    output = checks.gated(model, inputs, 12)
    answer = output.sequences[0, -12:]
    assert (answer != output.proposals[0]).any() or name in ("idefics3", "gemma3")  # These repeat one token.
    forced = iter(answer.repeat_interleave(2)[:, None])
    expected = checks.reference(model, inputs, 12, choose=lambda *_: next(forced))  # Layers 1 to 3.
    visual, text = (x[0].abs().sum((1, 2)) for x in (expected.visual, expected.text))
    torch.testing.assert_close(output.routes.grounding[0], visual / (visual + text), atol=1e-4, rtol=0)

    found, _ = force(Anatomy(model), checks.CONFIG, inputs, answer.tolist(), attention=True)
    assert checks.relative_error(found.effects[..., 0], expected.visual[0]) < 1e-4
    assert checks.relative_error(found.sources.sum(1), expected.visual[0].sum((1, 2))) < 1e-3
    some, _ = force(Anatomy(model), checks.CONFIG, inputs, answer.tolist(), [0, 3, 9])
    assert checks.relative_error(some.shares, output.routes.shares[0, [0, 3, 9]]) < 1e-4


def test_observing_gives_the_stock_tokens_and_forcing_takes_a_long_text():
    model, inputs = tiny.model(), tiny.inputs()
    output = checks.gated(model, inputs, 150, {"max_heads": 0})
    assert torch.equal(output.sequences, checks.stock(model, inputs, 150).sequences)
    found, _ = force(Anatomy(model), checks.CONFIG, inputs, output.sequences[0, -150:].tolist())
    assert checks.relative_error(found.shares, output.routes.shares[0]) < 1e-4
    assert crg.words(model, PROCESSOR, output).grounding == pytest.approx(
        found.shares.sum((1, 2)).tolist(), abs=1e-4
    )


def test_var_is_the_stock_models_attention_on_the_image():
    model, inputs = tiny.model(attention="eager"), tiny.inputs()
    weights = torch.stack(model(**inputs, output_attentions=True).attentions)[1:, 0, :, -1]
    found, _ = force(Anatomy(model), checks.CONFIG, inputs, [20], attention=True)
    torch.testing.assert_close(found.attention[0], weights[..., inputs["input_ids"][0] == tiny.IMAGE].sum(-1))


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_exact_effects_are_those_of_one_forward_a_head(decoder):
    model, inputs = tiny.model(), tiny.inputs(rows=tiny.PADDED)
    found = crg.exact_effects(
        model, heads=[(0, 1), (2, 0), (2, 3)], config=crg.CRGConfig(decoder=decoder), **inputs
    )
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)

    def objective(**gates):
        with crg.gated(model, **gates):
            return model(**inputs).logits[:, -1].log_softmax(-1).gather(1, found.token[:, None])[:, 0]

    assert found.visual.isfinite().sum() == 6
    for layer, head in ((0, 1), (2, 3)):
        gates = torch.ones_like(found.visual[0])
        gates[layer, head] = 0
        for route in ("visual", "text"):
            expected = objective() - objective(**{route: gates})
            torch.testing.assert_close(getattr(found, route)[:, layer, head], expected, atol=1e-4, rtol=0)


def test_only_first_mentions_of_content_words_are_doubted():
    tokenizer, tokens = PROCESSOR.tokenizer, answer_tokens(PROCESSOR, "the red dog. the dogs of Bo. a cat")
    model = tiny.model()
    prompt, shares = torch.tensor(tokenizer.encode("Is Bo red?")), torch.rand(len(tokens), 3, 6) / 18
    reading = read_words(
        model, tokenizer, prompt, tokens, shares, torch.zeros(len(tokens)), tiny.calibration()
    )
    assert reading.marked() == "the red dog(?). the dogs of Bo. a cat(?)"
    assert reading.without_doubts() == "the dogs of Bo."
    assert reading.words[-1].grounding == pytest.approx(float(shares[-1].sum()))
    with pytest.raises(crg.InputError, match="output_doubts"):
        read_words(model, tokenizer, prompt, tokens, shares, torch.zeros(len(tokens)), None).marked()


def test_a_calibration_warns_outside_its_model_and_its_tiling(tmp_path, recwarn):
    def warnings_with(**fields):
        dataclasses.replace(tiny.calibration(), **fields).save(tmp_path / "a.json")
        recwarn.clear()
        crg.grounding(model, PROCESSOR, tiny.inputs(), "a dog", calibration=tmp_path / "a.json")
        return " ".join(str(x.message) for x in recwarn if x.category is crg.CRGWarning)

    model = tiny.model()
    model.name_or_path = "somewhere/tiny"
    assert not warnings_with(visual_tokens=(16, 16))
    assert "fitted on 4 to 4 visual tokens" in warnings_with(visual_tokens=(4, 4))
    assert "does not record" in warnings_with(visual_tokens=None)
    assert "fitted for tiny-tuned" in warnings_with(model="tiny-tuned", visual_tokens=(16, 16))


def test_a_calibration_is_stored_and_fits_only_its_models_shape(tmp_path):
    model = tiny.model()
    (saved := tiny.calibration(0.3)).save(tmp_path / "a.json")
    loaded = crg.Calibration.of(model, tmp_path / "a.json")
    torch.testing.assert_close((loaded.thing, loaded.doubt), (saved.thing, saved.doubt), atol=0, rtol=1e-4)
    assert (
        crg.grounding(model, PROCESSOR, tiny.inputs(), "a dog", calibration=tmp_path / "a.json")
        .words[1]
        .doubt
    )
    with pytest.raises(crg.InputError, match="not this model's"):
        crg.Calibration.of(model, crg.Calibration("other", saved.thing, saved.doubt[1:], 0.2))

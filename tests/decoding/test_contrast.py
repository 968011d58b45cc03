"""Route contrast, the default, against the reference and by hand."""

import math

import pytest
import torch

import crg_kernels as crg
from crg_kernels import gating
from crg_kernels.models.vocabulary import Vocabulary
from tests import checkpoint, checks, tiny

PROCESSOR = checkpoint.processor()
DEFAULT = crg.CRGConfig()


def sharp(name="llava"):
    model = tiny.model(name)
    model.lm_head.weight *= 2  # Some tokens have no plausible rival.
    return model


def run(model, inputs, settings=None, **options):
    with crg.enable(model, PROCESSOR, **settings or {}):
        return model.generate(**inputs, max_new_tokens=40, **checks.EVERYTHING | options)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "qwen3_5"])
def test_the_default_equals_the_reference(name):
    model, inputs = sharp(name), tiny.inputs(name, (*tiny.PADDED, "tttt"))
    got = run(model, inputs)
    expected = crg.reference.generate(
        model, inputs, DEFAULT, 40, processor=PROCESSOR, return_dict_in_generate=True
    )
    checks.assert_same(got, expected)
    assert got.routes.acted[:2].any()
    assert not got.routes.acted[2].any()  # It has no image.
    assert torch.equal(run(model, inputs, output_routes=False).sequences, got.sequences)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.3}], ids=len)
def test_every_window_gives_the_same_bits(options):
    model, inputs, outputs = sharp(), tiny.inputs(), []
    for lookahead in (0, 2, 5, "auto"):
        torch.manual_seed(1)
        settings = {"lookahead": lookahead, "backend": "cpu"}
        outputs.append(run(model, inputs, settings, output_routes=False, **options))
        checks.assert_identical(outputs[-1], outputs[0])
    assert (outputs[0].proposals != outputs[0].sequences[:, -40:]).any()


@pytest.mark.parametrize(
    ("evidence", "repeats", "weights"),
    [
        (1.0, False, [0.5, 0.3, 0.19]),  # The word is grounded.
        (0.5, False, [0.5 * math.exp(-0.75), 0.3, 0.19]),
        (0.5, True, [0.5 * math.exp(-0.75), 0.3 * math.exp(-0.75), 0.19]),  # A repeat gains nothing on it.
    ],
)
def test_the_rule_by_hand(evidence, repeats, weights):
    chances = torch.tensor([0.5, 0.3, 0.19, 0.01])  # A word, two function words, and an implausible word.
    blind = torch.tensor([0.5 / math.exp(evidence), *[(1 - 0.5 / math.exp(evidence)) / 3] * 3])
    content, repeated = torch.tensor([1, 0, 0, 1]).bool(), torch.tensor([0, repeats, 0, 0]).float()
    got = gating.contrasted(chances.log(), blind.log(), content, repeated, DEFAULT).exp()
    assert got.tolist() == pytest.approx([*(0.99 * x / sum(weights) for x in weights), 0.01], rel=1e-5)


def test_only_lower_case_content_words_can_be_demoted():
    vocabulary = Vocabulary(DEFAULT, None, PROCESSOR)
    tokens = PROCESSOR.tokenizer.convert_tokens_to_ids(["▁dog", "▁Dog", "dog", "▁the", "▁yes", "▁no", "7"])
    mask = vocabulary.content_mask(tiny.VOCABULARY, torch.device("cpu"))
    assert mask[tokens].tolist() == list(map(vocabulary.opens_content, tokens)) == [True] + [False] * 6


def test_it_leaves_the_answer_alone_after_128_tokens():
    model, inputs = sharp(), tiny.inputs(rows=("tit",) * 16)
    with crg.enable(model, PROCESSOR):
        got = model.generate(**inputs, max_new_tokens=150, **checks.EVERYTHING)
    assert got.routes.acted[:, 106:128].any()
    assert not got.routes.acted[:, 128:].any()
    assert torch.equal(
        got.sequences, crg.reference.generate(model, inputs, DEFAULT, 150, processor=PROCESSOR)
    )

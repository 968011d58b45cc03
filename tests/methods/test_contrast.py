"""Route contrast, against the reference and by hand."""

import math
from types import SimpleNamespace

import pytest
import torch

import crg_kernels as crg
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime.engine import engine_of
from tests import checkpoint, checks, tiny

PROCESSOR = checkpoint.processor()
CONTRAST = crg.CRGConfig(method="contrast")


def sharp(name="llava"):
    model = tiny.model(name)
    model.lm_head.weight *= 2  # Some tokens have no plausible runner-up.
    return model


def run(model, inputs, settings=None, **options):
    with crg.enable(model, PROCESSOR, CONTRAST, **settings or {}):
        return model.generate(**inputs, max_new_tokens=40, **checks.EVERYTHING | options)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "qwen3_5"])
def test_it_equals_the_reference(name):
    model, inputs = sharp(name), tiny.inputs(name, (*tiny.PADDED, "tttt"))
    got = run(model, inputs)
    expected = crg.reference.generate(
        model, inputs, CONTRAST, 40, processor=PROCESSOR, return_dict_in_generate=True
    )
    checks.assert_same(got, expected)
    assert got.routes.acted[:2].any()
    assert not got.routes.acted[2].any()  # It has no image.
    assert torch.equal(run(model, inputs, output_routes=False).sequences, got.sequences)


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
    vocabulary = SimpleNamespace(content_mask=lambda *_: torch.tensor([True, False, False, True]))
    position = SimpleNamespace(
        prompt=(2, 1 if repeats else 3), answer=(2,), logits=chances.log(), likeliest=0, vocabulary=vocabulary
    )
    got = crg.RouteContrast().combine(position, blind.log()).exp()
    assert got.tolist() == pytest.approx([*(0.99 * x / sum(weights) for x in weights), 0.01], rel=1e-5)


def test_only_lower_case_content_words_can_be_demoted():
    vocabulary = Vocabulary(tiny.model(), PROCESSOR)
    tokens = PROCESSOR.tokenizer.convert_tokens_to_ids(["▁dog", "▁Dog", "dog", "▁the", "▁yes", "▁no", "7"])
    mask = vocabulary.content_mask(tiny.VOCABULARY, torch.device("cpu"))
    assert mask[tokens].tolist() == list(map(vocabulary.opens_content, tokens)) == [True] + [False] * 6


def test_it_leaves_the_answer_alone_after_128_tokens():
    model, inputs = sharp(), tiny.inputs(rows=("tit",) * 16)
    with crg.enable(model, PROCESSOR, CONTRAST):
        got = model.generate(**inputs, max_new_tokens=150, **checks.EVERYTHING)
    assert got.routes.acted[:, 106:128].any()
    assert not got.routes.acted[:, 128:].any()
    assert torch.equal(
        got.sequences, crg.reference.generate(model, inputs, CONTRAST, 150, processor=PROCESSOR)
    )


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_it_builds_no_graph_and_saves_no_tape(decoder):
    model, inputs = sharp().requires_grad_(), tiny.inputs()
    crg.enable(model, PROCESSOR, CONTRAST, decoder=decoder)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("autograd saved a tensor"), id):
        got = model.generate(**inputs, max_new_tokens=40, return_dict_in_generate=True)
    assert (got.proposals != got.sequences[:, -40:]).any()
    for pool in engine_of(model)._pools.values():
        (lane,) = pool.idle
        workspace = list(lane.workspaces.values())[-1]
        ((_, saved),) = workspace.saving.pairs
        assert saved.shape[1] == tiny.WIDTH  # The input of the first gated layer.

"""VCD, PAI and random heads, against their formulas on the stock model."""

import zlib

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import crg_kernels as crg
from crg_kernels.methods.base import seeded_generator
from tests import checks, tiny

STEPS = 12


def extended(inputs, tokens):
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens]).long()], 1)
    return {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


def boosted(inputs, first):
    """The model with PAI's attention for the last query alone, on the cache that such steps leave."""
    visual = inputs["input_ids"][0] == tiny.IMAGE

    def attention(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ k.transpose(2, 3) * scaling
        if module.layer_idx >= 2:
            scores[:, :, first:, visual] += 0.5 * scores[:, :, first:, visual].abs()
        return ((scores + mask).softmax(-1) @ v).transpose(1, 2), None

    AttentionInterface.register("boosted", attention)
    AttentionMaskInterface.register("boosted", eager_mask)
    model = tiny.model()
    model.get_decoder().config._attn_implementation = "boosted"
    return model(**inputs)


def without_image(inputs):
    ids = inputs["input_ids"]
    return {"input_ids": ids[ids != tiny.IMAGE][None]}


def noised(inputs):
    pixels = inputs["pixel_values"][0]
    betas = 1e-5 + 499e-5 * torch.sigmoid(-6 + 12 * torch.arange(1000.0).double() / 999)
    signal = (1 - betas).prod().float()
    noise = torch.randn(pixels.shape, generator=seeded_generator(0, zlib.crc32(pixels.numpy().tobytes())))
    return inputs | {"pixel_values": (signal.sqrt() * pixels + (1 - signal).sqrt() * noise)[None]}


@pytest.mark.parametrize(("name", "decoder"), [("vcd", "fused"), ("vcd", "general"), ("pai", "general")])
def test_a_baseline_follows_its_formula(name, decoder):
    model, own, tokens = tiny.model(), tiny.inputs(), []
    second = noised(own) if name == "vcd" else without_image(own)
    for _ in range(STEPS):
        inputs = extended(own, tokens)
        clean = model(**inputs) if name == "vcd" else boosted(inputs, own["input_ids"].shape[1] - 1)
        c, u = (x.logits[0, -1].log_softmax(-1) for x in (clean, model(**extended(second, tokens))))
        scores = 2 * c - u if name == "vcd" else u + 1.1 * (c - u)
        tokens.append(int(scores.masked_fill(c.exp() < 0.1 * c.exp().max(), -torch.inf).argmax()))
    stock = model.generate(**own, max_new_tokens=STEPS)
    crg.enable(model, method=name, decoder=decoder)
    assert (
        model.generate(**own, max_new_tokens=STEPS)[0, -STEPS:].tolist()
        == tokens
        != stock[0, -STEPS:].tolist()
    )


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3", "paligemma", "qwen3_5"])
@pytest.mark.parametrize("method", ["vcd", "pai"], indirect=True)
def test_a_second_prompt_is_made_for_each_kind_of_image_input(method, family):
    model, settings = tiny.model(family), {"decoder": "auto" if method.name == "vcd" else "general"}
    batch = checks.gated(model, tiny.inputs(family, tiny.PADDED), 3, settings)
    alone = checks.gated(model, tiny.inputs(family, tiny.PADDED[1:], seed=1), 3, settings)
    checks.assert_same(batch, alone, slice(1, 2))


@pytest.mark.parametrize("method", ["random"], indirect=True)
def test_random_heads_take_the_papers_gate_values_and_their_logits_are_those_of_the_gates(method):
    model, inputs = tiny.model(), tiny.inputs()
    output = checks.gated(model, inputs, 40, {"layers": (0, 3), "conflict_b": None})
    gates = output.routes.gates
    assert float((gates < 1).float().mean()) == pytest.approx(0.5, abs=0.05)
    assert gates.min() >= 0.5
    with crg.gated(model, text=gates[:, 0]):
        assert checks.relative_error(model(**inputs).logits[:, -1], output.logits[0]) < 1e-5


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("method", ["vcd", "pai"], indirect=True)
def test_each_of_several_return_sequences_has_its_second_prompt(method, family):
    model, inputs = tiny.model(family), tiny.inputs(family, tiny.PADDED)
    got = checks.gated(model, inputs, 3, do_sample=True, top_k=1, num_return_sequences=2)
    checks.assert_same(got, checks.gated(model, inputs, 3), slice(0, 4, 2))

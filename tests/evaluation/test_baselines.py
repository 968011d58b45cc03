"""VCD and PAI in our loop, against their formulas on the stock model."""

import pytest
import torch
from crg_kernels.jobs.method import Request
from PIL import Image
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import crg_kernels as crg
from crg_kernels.evaluation.methods import method_named
from crg_kernels.inputs.chat import Chat
from crg_kernels.jobs.job import Job
from crg_kernels.models.prefill import Prefiller
from tests import checkpoint, tiny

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


@pytest.mark.parametrize("name", ["vcd", "pai"])
def test_a_baseline_follows_its_formula(photo, name):
    chat, image, tokens = Chat(tiny.model(), checkpoint.processor()), Image.open(photo), []
    method = method_named(name, crg.CRGConfig(), 0, list)
    own = chat.inputs([image], "the dog", STEPS)
    rival = dict(own if name == "vcd" else chat.inputs([], "the dog", STEPS))
    if name == "vcd":
        signal = (
            (1 - 1e-5 - 499e-5 * torch.sigmoid(-6 + 12 * torch.arange(1000.0).double() / 999)).prod().float()
        )
        noise = torch.randn(
            own["pixel_values"].shape, generator=method.generator(image.resize((8, 8)).tobytes())
        )
        rival["pixel_values"] = signal.sqrt() * own["pixel_values"] + (1 - signal).sqrt() * noise
    for _ in range(STEPS):
        inputs = extended(own, tokens)
        clean = chat.model(**inputs) if name == "vcd" else boosted(inputs, own["input_ids"].shape[1] - 1)
        c, u = (x.logits[0, -1].log_softmax(-1) for x in (clean, chat.model(**extended(rival, tokens))))
        scores = 2 * c - u if name == "vcd" else u + 1.1 * (c - u)
        tokens.append(int(scores.masked_fill(c.exp() < 0.1 * c.exp().max(), -torch.inf).argmax()))
    ((record,),) = Job(Prefiller(chat), 4).run([Request("1", (photo,), "the dog", STEPS)], {name: method})
    assert record["text"] == chat.processor.decode(tokens, skip_special_tokens=True).strip()
    assert record["changed"] > 0

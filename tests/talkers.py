"""Random models that talk of things in short sentences, so that verify has something to check."""

import torch

import crg_kernels as crg
from crg_kernels.models import questions
from tests import checkpoint, checks, tiny

THINGS = "bus car cup hat hen jar kite lamp map mug net oven pan pig pot rug sofa tent van wall".split()  # noqa: SIM905
PROCESSOR = checkpoint.processor([*THINGS, "and", "a", "is"])
TOKENIZER = PROCESSOR.tokenizer
SETTINGS = {"processor": PROCESSOR, "config": crg.CRGConfig(bar=2)}
STEPS = 24
PENALTY = 1.3  # Without it, a random model names one thing over and over.
GRAMMAR = [["▁a", "▁the"], [f"▁{thing}" for thing in THINGS], [".", ",", "▁and", "▁of"]]  # In a circle.


def count_any_reply(monkeypatch):
    """A random model gives Yes and No little of its probability."""
    monkeypatch.setattr(questions, "_LEAST_MASS", 0)
    monkeypatch.setattr(crg.reference.verify, "LEAST_MASS", 0)


def talker(name="llava"):
    """The first coordinates of its hidden state hold the token's place in GRAMMAR, which no layer changes."""
    model, places = tiny.model(name), len(GRAMMAR)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings().weight
    head.weight = torch.nn.Parameter(8 * head.weight, requires_grad=False)
    for path, module in model.get_decoder().named_modules():
        if path.endswith(("o_proj", "out_proj", "down_proj")):
            module.weight[:places] = 0
        if path.endswith("v_proj"):  # So that the image counts for more.
            module.weight *= 8
    embeddings[:, :places] = head.weight[:, :places] = 0
    embeddings[:, places - 1] = 1  # Any other token is followed as the last kind is.
    for place, pieces in enumerate(GRAMMAR):
        tokens = TOKENIZER.convert_tokens_to_ids(pieces)
        embeddings[tokens, :places] = torch.eye(places)[place]
        head.weight[tokens, (place - 1) % places] = 1000
    return model


def stock(model, inputs):
    return checks.stock(model, inputs, STEPS, repetition_penalty=PENALTY).sequences


def verified(model, inputs, decoder="fused", steps=STEPS, settings=None, **options):
    options |= {"repetition_penalty": PENALTY, "output_doubts": True}
    return checks.gated(model, inputs, steps, SETTINGS | {"decoder": decoder} | (settings or {}), **options)

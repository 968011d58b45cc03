"""Plain and quantised weights: peak memory beside stock's, and the distance from bitsandbytes' arithmetic."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

import crg_kernels as crg
from benchmarks import workload
from benchmarks.test_decode import PAPER, each_model
from crg_kernels.hf.loading import Checkpoint
from crg_kernels.models import quantised
from crg_kernels.models.arithmetic import widening
from crg_kernels.profiling import machine

TOKENS = 32


def peak_memory(size, quantize, config, photo):
    chat = Checkpoint(workload.MODELS[size], quantize=quantize).load(one_tile=True)
    inputs = chat.inputs([photo], workload.DEFAULT_PROMPT, TOKENS)

    def answer():
        if config:
            crg.enable(chat.model, chat.processor, config)
        chat.model.generate(**inputs, max_new_tokens=TOKENS if config else 4)  # Fewer only flatter stock.

    return machine.peak_memory(answer, chat.model.device)


@each_model
@pytest.mark.parametrize("quantize", [None, "int8", "nf4"])
def test_peak_memory(compare, photos, size, quantize):
    """Of `enable` and one call with the model's own tower, each in a process of its own."""

    def one_round(index):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            stock, gated = (
                pool.submit(peak_memory, size, quantize, x, photos[index]).result() for x in (None, PAPER)
            )
        return {"stock MB": stock / 1e6, "gated / stock": gated / stock}

    compare(one_round, 1)


@each_model
@pytest.mark.parametrize("quantize", ["int8", "nf4"])
@torch.no_grad()
def test_distance_from_bitsandbytes(compare, photos, size, quantize):
    """Along our ungated answer: its next-token distributions against ours, and against dequantised bf16."""
    chat = Checkpoint(workload.MODELS[size], quantize=quantize).load(one_tile=True)
    model = chat.model

    def one_round(index):
        inputs = chat.inputs([photos[index]], workload.DEFAULT_PROMPT, 128)
        with crg.enable(model, method="none", decoder="fused"):
            answer = model.generate(
                **inputs, max_new_tokens=128, return_dict_in_generate=True, output_logits=True
            )
        ours, ids = torch.cat(answer.logits).log_softmax(-1), answer.sequences[:, :-1]
        forced = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with widening(model):
            others = {"bitsandbytes": model(**forced).logits}
            with quantised.dequantising(model):
                others["dequantised"] = model(**forced).logits
        figures = {}
        for name, logits in others.items():
            theirs = logits[0, -len(ours) :].float().log_softmax(-1)
            figures[f"mean KL from {name}, millinats"] = 1e3 * float(
                (ours.exp() * (ours - theirs)).sum(-1).mean()
            )
            figures[f"mean % same token as {name}"] = 100 * float(
                (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
            )
        return figures

    compare(one_round, 3)

"""Gated decoding through `model.generate`, beside ungated llama.cpp with weights of the same width.

Times are milliseconds per token after the first, so "llama.cpp / paper" is above 1 where we are faster.
Each round has another photo. Both sides have the same threads and start from the same input embeddings.
"""

import pytest
import torch
from transformers import AutoProcessor

import crg_kernels as crg
from benchmarks import llama_cpp_peer, workload
from benchmarks.test_decode import PAPER, TOKENS, each_model, prepared
from crg_kernels.hf.loading import Checkpoint
from crg_kernels.profiling import timing

CONFIGS = {"verify": crg.CRGConfig(), "contrast": crg.CRGConfig(method="contrast"), "paper": PAPER}
PEER_TYPES = {"bf16": "bf16", "int8": "Q8_0", "nf4": "Q4_0"}
ROUNDS, WARM_UP_TOKENS = 3, 16

pytestmark = pytest.mark.skipif(workload.DEVICE.type != "cpu", reason="llama.cpp is built for the CPU only.")


def gated_runners(plain, weights):
    """Each method on `plain`, or on a model whose decoder layers bitsandbytes has quantised."""
    processor = AutoProcessor.from_pretrained(plain.name_or_path)
    model = plain
    if weights != "bf16":
        model = Checkpoint(plain.name_or_path, "cpu", "bfloat16", quantize=weights).load_model()
        model.model.vision_model.forward = plain.model.vision_model.forward  # It remembers the photos.
        model.generation_config.eos_token_id = None
    return {name: timing.gated_runner(model, config, processor) for name, config in CONFIGS.items()}


def input_embeddings(model, inputs):
    ids = inputs["input_ids"][0]
    embeddings = model.get_input_embeddings()(ids)
    features = model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
    embeddings[ids == model.config.image_token_id] = features.pooler_output[0]
    return embeddings.float().numpy()


def earlier_counts(size):
    counts = crg.NgramCounts()
    for tokens in workload.earlier_answers(size):
        counts.add(tokens)
    return counts


@pytest.fixture
def peer(size, weights):
    path = llama_cpp_peer.gguf_path(workload.MODELS[size], PEER_TYPES[weights])
    if not path.exists():
        pytest.skip(f"There is no {path}. `make llama-cpp` builds llama.cpp and converts the models.")
    with llama_cpp_peer.running(path, torch.get_num_threads()) as running:
        yield running


@pytest.mark.parametrize("weights", PEER_TYPES)
@each_model
def test_against_llama_cpp(compare, photos, peer, size, weights):
    """A run "with counts" has the n-gram counts of 200 earlier answers."""
    plain, _, ask = prepared(size)
    runners = gated_runners(plain, weights)

    def our_times(inputs, count):
        def milliseconds(run, **options):
            return 1e3 * run(inputs, count, **options).per_token

        times = {name: milliseconds(run) for name, run in runners.items()}
        if weights != "nf4":
            for name, run in runners.items():  # A call adds its answer to the counts, so each has its own.
                times[f"{name} with counts"] = milliseconds(run, ngram_counts=earlier_counts(size))
        return times

    def one_round(index):
        inputs = ask([photos[index]])
        theirs = 1e3 * peer.answer(input_embeddings(plain, inputs), TOKENS).per_token
        ours = our_times(inputs, TOKENS)
        ratios = {f"llama.cpp / {name}": theirs / time for name, time in ours.items()}
        return {"llama.cpp": theirs, **ours, **ratios, "its flash attention": peer.flash_attention}

    first = ask(photos[:1])
    peer.tune(input_embeddings(plain, first))
    our_times(first, WARM_UP_TOKENS)
    compare(one_round, ROUNDS)

"""The fused step of each family that is not Llama-shaped, on random weights at real layer shapes.

Times are milliseconds per token after the first, for the few layers that `random_families` keeps. The ungated
step decodes one token a sweep. Route contrast replays another of SmolVLM-500M's answers in each round.
"""

import pytest
from transformers import AutoTokenizer

import crg_kernels as crg
from benchmarks import random_families, replay, workload
from crg_kernels.profiling import machine, timing

CONTRAST = crg.CRGConfig(method="contrast", decoder="fused")
UNGATED = CONTRAST.with_method("none").replace(lookahead=0)
# Only a replay's steps differ from one another, so only it needs a whole answer.
TOKENS = {"stock": 16, "ungated": 32, "replayed contrast": replay.TOKENS}
ROUNDS, WARM_UP_TOKENS = 3, 16


@pytest.mark.parametrize("family", random_families.SHAPES)
def test_a_family(compare, family):
    model = random_families.model(family, workload.DEVICE)
    inputs = random_families.inputs(family, workload.DEVICE)
    step_bytes = random_families.bytes_a_step(model)
    tokenizer = AutoTokenizer.from_pretrained(workload.MODELS["256M"])  # The replay overrules its words.
    contrasting = crg.enable(timing.twin(model), tokenizer, CONTRAST).model
    runners = {
        "stock": timing.through_generate(model),
        "ungated": timing.gated_runner(model, UNGATED),
        "replayed contrast": timing.through_generate(contrasting),
    }

    def milliseconds(name):
        return 1e3 * runners[name](inputs, TOKENS[name]).per_token

    def one_round(index):
        times = {name: milliseconds(name) for name in ("stock", "ungated")}
        bandwidth = machine.memory_bandwidth(workload.DEVICE)
        with replay.replaying(index, workload.DEVICE, "contrast"):
            times["replayed contrast"] = milliseconds("replayed contrast")
        return times | {
            "stock / ungated": times["stock"] / times["ungated"],
            "ungated share of bandwidth": step_bytes / (times["ungated"] / 1e3) / bandwidth,
            "replayed contrast / ungated": times["replayed contrast"] / times["ungated"],
            "MB a step": step_bytes / 1e6,
            "memory GB/s": bandwidth / 1e9,
        }

    with replay.replaying(0, workload.DEVICE, "contrast"):
        ids = contrasting.generate(**inputs, max_new_tokens=WARM_UP_TOKENS)
    expected = [step.emitted for step in replay.recorded(0, "contrast")[:WARM_UP_TOKENS]]
    assert ids[0, -WARM_UP_TOKENS:].tolist() == expected, "The replay no longer steers the decoding loop."
    compare(one_round, ROUNDS)

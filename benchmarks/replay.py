"""A real model's margins and changes, replayed on random weights, whose own logits are flat.

`python -m benchmarks.replay` records them anew.
"""

import json
from pathlib import Path
from unittest import mock

import torch

import crg_kernels as crg
from crg_kernels.decoding.rule import Rule

RECORDING = Path(__file__).with_name("margins.json")
_FIRST_TOKEN = 100  # The four tokens from here on stand for the likeliest three and any other.


def _with_rule(rule):
    return mock.patch("crg_kernels.decoding.call.Rule", rule)


def replaying(answer, device):
    """Within it, gated decoding does all its work, but proposes and emits as the recorded answer did."""
    steps = json.loads(RECORDING.read_text())["answers"][answer]
    proposed = torch.tensor([[0, -second, -third, -50] for second, third, _ in steps], device=device)
    emitted = torch.eye(4, device=device)[[rank for *_, rank in steps]]

    class Replay(Rule):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_greedy = False

        def unwarped(self, contexts, logits, final):
            table = emitted if final else proposed
            scores = torch.full_like(logits, -100)
            for row, context in zip(scores, contexts, strict=True):
                row[_FIRST_TOKEN : _FIRST_TOKEN + 4] = table[len(context.answer)]
            return scores

    return _with_rule(Replay)


def record():
    from benchmarks import workload

    name, tops, answers = workload.MODELS["500M"], [], []

    class Recorder(Rule):
        def unwarped(self, contexts, logits, final):
            scores = super().unwarped(contexts, logits, final)
            if not final:
                tops.append(scores[0].topk(3))
            return scores

    model, processor = workload.load(name, torch.float32)
    crg.enable(model, preset="paper", lookahead=0)
    for photo in workload.photos()[:5]:
        tops.clear()
        with _with_rule(Recorder):
            ids = model.generate(
                **workload.ask(processor, [photo], model), max_new_tokens=128, min_new_tokens=128
            )
        answers.append([])
        for (values, tokens), token in zip(tops, ids[0, -128:].tolist(), strict=True):
            gaps = [round(float(values[0] - value), 2) for value in values[1:]]
            answers[-1].append([*gaps, [*tokens.tolist(), token].index(token)])
    step = ["how far the second token trails", "and the third", "the emitted token's rank, 3 for any lower"]
    recording = {"model": name, "preset": "paper", "step": step, "answers": answers}
    RECORDING.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record()

"""A real model's answers, replayed on random weights, whose own logits are flat.

Lookahead's speed depends on the margins, on where a method acts and changes a token, and on how often
tokens repeat. A replay has all of these from a recording. `python -m benchmarks.replay` records anew.
"""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import crg_kernels as crg
from crg_kernels.decoding.rule import Rule
from crg_kernels.ops.indices import sent

RECORDING = Path(__file__).with_name("margins.json")
CONFIGS = {"contrast": crg.CRGConfig(method="contrast"), "paper": crg.CRGConfig(preset="paper")}
ANSWERS, TOKENS = 5, 128
_FIRST_TOKEN = 160  # The random models' prompts hold only lower ones.
_SMALLEST_GAP = 0.01  # A tie would go to the lower token.


class Step(NamedTuple):
    likeliest: list[int]  # Three tokens.
    gaps: list[float]  # How far the second and the third trail the first.
    acts: bool
    emitted: int


def recorded(answer, method):
    """The answer's steps. Tokens are numbered as they first appear, so that they fit a small vocabulary."""
    numbers = {}

    def number(token):
        return numbers.setdefault(token, _FIRST_TOKEN + len(numbers))

    steps = json.loads(RECORDING.read_text())["answers"][method][answer]
    return [
        Step(list(map(number, likeliest)), gaps, acts, number(emitted))
        for likeliest, gaps, acts, emitted in steps
    ]


@contextlib.contextmanager
def _patched(method, rule, acts):
    with (
        mock.patch("crg_kernels.decoding.call.Rule", rule),
        mock.patch.object(type(CONFIGS[method].method), "acts", acts),
    ):
        yield


def replaying(answer, device, method="paper"):
    """Within it, the method does all its work, but proposes, acts and emits as in the recorded answer."""
    steps = recorded(answer, method)
    likeliest = torch.tensor([step.likeliest for step in steps], device=device)
    emitted = torch.tensor([[step.emitted] for step in steps], device=device)
    proposed = -torch.tensor([[0, *step.gaps] for step in steps], device=device)
    own_acts = type(CONFIGS[method].method).acts

    class Replay(Rule):
        def unwarped(self, contexts, logits, final):
            indices = sent([len(context.answer) for context in contexts], logits.device)
            scores = torch.full_like(logits, -100)
            if final:
                return scores.scatter_(1, emitted[indices], 0)
            return scores.scatter_(1, likeliest[indices], proposed[indices])

    def acts(self, position):
        own_acts(self, position)  # For the time that it takes.
        return steps[position.step].acts

    return _patched(method, Replay, acts)


def _record_answer(model, inputs, method):
    tops, acted = {}, {}
    own_acts = type(CONFIGS[method].method).acts

    class Recorder(Rule):
        def unwarped(self, contexts, logits, final):
            scores = super().unwarped(contexts, logits, final)
            if not final:
                tops[len(contexts[0].answer)] = scores[0].topk(3)
            return scores

    def acts(self, position):
        acted[position.step] = own_acts(self, position)
        return acted[position.step]

    with _patched(method, Recorder, acts):
        ids = model.generate(**inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    steps = []
    for index, token in enumerate(ids[0, -TOKENS:].tolist()):
        scores, likeliest = tops[index]
        gaps = [max(round(float(scores[0] - score), 2), _SMALLEST_GAP) for score in scores[1:]]
        steps.append(Step(likeliest.tolist(), gaps, acted[index], token))
    return steps


def record():
    from benchmarks import workload  # It needs scikit-image, which a replay does not.

    name, answers = workload.MODELS["500M"], {}
    model, processor = workload.load(name, torch.float32)
    workload.encode_images_once(model)
    prompts = [workload.ask(processor, [photo], model) for photo in workload.photos()[:ANSWERS]]
    for method, config in CONFIGS.items():
        crg.enable(model, processor, config, lookahead=0)
        answers[method] = [_record_answer(model, inputs, method) for inputs in prompts]
    recording = {"model": name, "step": Step._fields, "answers": answers}
    RECORDING.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record()

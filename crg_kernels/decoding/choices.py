"""Choosing tokens for many positions at once, with one read from the device."""

from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels.decoding.rule import Context, Rule, Summary


class Choice(NamedTuple):
    token: int
    scores: Tensor | None  # The processed logits, if the call outputs them.
    is_finite: bool


class Proposal(NamedTuple):
    choice: Choice
    runners_up: dict[int, float]  # The tokens that come nearest, and how far each trails.
    likeliest: int  # By the logits themselves,
    lead: float  # and how far the second trails it.


class Readout:
    """Brings results to the host. When one is needed, all that have been asked for travel with it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, list[float]]] = []

    def ask(self, summaries: Tensor) -> Callable[[], list[Summary]]:
        numbers: list[float] = []
        self._waiting.append((summaries.flatten(), numbers))

        def rows() -> list[Summary]:
            if not numbers:
                self._transfer()
            width = summaries.shape[1]
            return [
                Summary.unpacked(numbers[start : start + width]) for start in range(0, len(numbers), width)
            ]

        return rows

    def _transfer(self) -> None:
        tensors = [tensor for tensor, _ in self._waiting]
        arrived = iter((torch.cat(tensors) if len(tensors) > 1 else tensors[0]).tolist())
        for tensor, numbers in self._waiting:
            numbers.extend(islice(arrived, len(tensor)))
        self._waiting.clear()


def propose(
    rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, readout: Readout
) -> Callable[[], list[Proposal]]:
    """For probes' logits [position, V]. It leaves no trace, and only its result waits for the device."""
    summaries, scores = _decide(rules, contexts, logits, final=False)
    rows = readout.ask(summaries)
    return lambda: list(map(_proposal, rows(), scores))


def _choice(summary: Summary, scores: Tensor | None) -> Choice:
    return Choice(summary.token, scores, is_finite=not summary.is_nan)


def _proposal(summary: Summary, scores: Tensor | None) -> Proposal:
    runners_up = dict(zip(summary.nearest, summary.gaps, strict=True))
    runners_up.pop(summary.token, None)
    return Proposal(_choice(summary, scores), runners_up, summary.likeliest, summary.lead)


def choose(
    rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, readout: Readout
) -> list[Choice]:
    """For final logits [position, V]. Once for each position, unless the rules are stateless."""
    summaries, scores = _decide(rules, contexts, logits, final=True)
    return list(map(_choice, readout.ask(summaries)(), scores))


def _decide(
    rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, final: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """The positions' summaries, and the scores of each. Each goes by its own rule."""
    if all(rule.is_plain for rule in rules):
        rules = [rules[0]] * len(rules)
    summaries: list[Tensor] = []
    scores: list[Tensor | None] = []
    for rule, same_rule in groupby(rules):
        count = len(list(same_rule))
        rows = slice(len(scores), len(scores) + count)
        decision = rule.decide(contexts[rows], logits[rows], final)
        summaries.append(decision.summaries)
        scores.extend([None] * count if decision.scores is None else decision.scores)
    return torch.cat(summaries) if len(summaries) > 1 else summaries[0], scores

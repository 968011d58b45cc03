"""Choosing tokens for many positions at once, with one read from the device."""

from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from crg_kernels.decoding.rule import Context, Decision, Rule


class Choice(NamedTuple):
    token: int
    scores: Tensor  # The processed logits.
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

    def ask(self, **tensors: Tensor) -> Callable[[], list[dict[str, list[float]]]]:
        """For each row of several [row, n] tensors. fp32 holds any token id exactly."""
        columns, width = {}, 0
        for name, tensor in tensors.items():
            columns[name] = slice(width, width + tensor.shape[1])
            width += tensor.shape[1]
        numbers: list[float] = []
        self._waiting.append((torch.cat(list(tensors.values()), 1).flatten(), numbers))

        def rows() -> list[dict[str, list[float]]]:
            if not numbers:
                self._transfer()
            by_row = (numbers[start : start + width] for start in range(0, len(numbers), width))
            return [{name: row[part] for name, part in columns.items()} for row in by_row]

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
    decision = _decide(rules, contexts, logits, final=False)
    numbers = decision._asdict()
    del numbers["scores"]
    rows = readout.ask(**numbers)
    return lambda: list(map(_proposal, decision.scores, rows()))


def _proposal(scores: Tensor, row: dict[str, list[float]]) -> Proposal:
    choice = Choice(int(row["tokens"][0]), scores, is_finite=not row["is_nan"][0])
    runners_up = dict(zip(map(int, row["nearest"]), row["gaps"], strict=True))
    runners_up.pop(choice.token, None)
    return Proposal(choice, runners_up, int(row["likeliest"][0]), row["lead"][0])


def choose(
    rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, readout: Readout
) -> list[Choice]:
    """For final logits [position, V]. Once for each position, unless the rules are stateless."""
    decision = _decide(rules, contexts, logits, final=True)
    rows = readout.ask(tokens=decision.tokens, is_nan=decision.is_nan)()
    return [
        Choice(int(row["tokens"][0]), scores, is_finite=not row["is_nan"][0])
        for row, scores in zip(rows, decision.scores, strict=True)
    ]


def _decide(rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, final: bool) -> Decision:
    """Each position goes by its own rule."""
    if all(rule is rules[0] or (rule.is_greedy and rules[0].is_greedy) for rule in rules):
        return rules[0].decide(contexts, logits, final)
    parts, start = [], 0
    for rule, same_rule in groupby(rules):
        rows = slice(start, start + len(list(same_rule)))
        parts.append(rule.decide(contexts[rows], logits[rows], final))
        start = rows.stop
    return tree_map(lambda *fields: None if fields[0] is None else torch.cat(fields), *parts)

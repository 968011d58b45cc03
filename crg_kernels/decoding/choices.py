"""Choosing tokens for many positions at once, with one read from the device."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from crg_kernels.decoding.rule import Context, Decision, Rule

_RUNNERS_UP = 2


class Choice(NamedTuple):
    token: int
    scores: Tensor  # The processed logits.
    is_finite: bool


class Proposal(NamedTuple):
    choice: Choice
    runners_up: dict[int, float]  # The tokens that come nearest, and how far each trails.
    likeliest: int  # By the logits themselves,
    lead: float  # and how far the second trails it.


def propose(rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor) -> list[Proposal]:
    """For probes' logits [position, V]. Any number of calls leave no trace."""
    decision = _decide(rules, contexts, logits, final=False)
    assert decision.gaps is not None
    gaps, nearest = decision.gaps.topk(1 + _RUNNERS_UP, largest=False)
    if all(rule.is_greedy for rule in rules):
        likeliest, leads = decision.tokens, gaps[:, 1:2]
    else:
        top_logits, top_tokens = logits.topk(2)
        likeliest, leads = top_tokens[:, :1], -top_logits.diff()
    rows = _read(
        token=decision.tokens,
        is_nan=decision.is_nan,
        nearest=nearest,
        gaps=gaps,
        likeliest=likeliest,
        lead=leads,
    )
    proposals = []
    for scores, row in zip(decision.scores, rows, strict=True):
        choice = Choice(int(row["token"][0]), scores, is_finite=not row["is_nan"][0])
        runners_up = dict(zip(map(int, row["nearest"]), row["gaps"], strict=True))
        runners_up.pop(choice.token, None)
        proposals.append(Proposal(choice, runners_up, int(row["likeliest"][0]), row["lead"][0]))
    return proposals


def choose(rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor) -> list[Choice]:
    """For final logits [position, V]. Once for each position, unless the rules are stateless."""
    decision = _decide(rules, contexts, logits, final=True)
    tokens = decision.tokens.masked_fill(decision.is_nan, -1).flatten().tolist()
    return [
        Choice(max(token, 0), row, token >= 0) for token, row in zip(tokens, decision.scores, strict=True)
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


def _read(**tensors: Tensor) -> list[dict[str, list[float]]]:
    """Each row of several [row, n] tensors, in one transfer. fp32 holds any token id exactly."""
    columns, start = {}, 0
    for name, tensor in tensors.items():
        columns[name] = slice(start, start + tensor.shape[1])
        start += tensor.shape[1]
    rows = torch.cat(list(tensors.values()), 1).tolist()
    return [{name: row[part] for name, part in columns.items()} for row in rows]

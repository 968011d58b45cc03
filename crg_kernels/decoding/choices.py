"""Choosing tokens for many positions at once, with one read from the device."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels.decoding.rule import Context, Rule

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
    scores, deciding = _apply(rules, contexts, logits, final=False)
    best_score, best = deciding.max(-1, keepdim=True)
    top_scores, top_tokens = deciding.topk(1 + _RUNNERS_UP)
    top_logits, likeliest = (top_scores, top_tokens) if deciding is logits else logits.topk(2)
    columns = _read(
        token=best,
        score=best_score,
        top_tokens=top_tokens,
        gaps=best_score - top_scores,
        likeliest=likeliest,
        top_logits=top_logits,
    )
    proposals = []
    for row_scores, row in zip(scores, columns, strict=True):
        choice = Choice(int(row["token"][0]), row_scores, is_finite=not math.isnan(row["score"][0]))
        runners_up = dict(zip(map(int, row["top_tokens"]), row["gaps"], strict=True))
        runners_up.pop(choice.token, None)
        lead = row["top_logits"][0] - row["top_logits"][1]
        proposals.append(Proposal(choice, runners_up, int(row["likeliest"][0]), lead))
    return proposals


def choose(rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor) -> list[Choice]:
    """For final logits [position, V]. Once for each position, unless the rules are stateless."""
    scores, deciding = _apply(rules, contexts, logits, final=True)
    best_score, best = deciding.max(-1)
    tokens = best.masked_fill(best_score.isnan(), -1).tolist()
    return [Choice(max(token, 0), row, token >= 0) for token, row in zip(tokens, scores, strict=True)]


def _apply(
    rules: Sequence[Rule], contexts: Sequence[Context], logits: Tensor, final: bool
) -> tuple[Tensor, Tensor]:
    """The processed scores, and those with a sample's noise, whose largest entry is the token."""
    if all(rule.is_greedy for rule in rules):
        return logits, logits
    scores, deciding, start = [], [], 0
    for rule, same_rule in groupby(rules):
        rows = slice(start, start + len(list(same_rule)))
        scores.append(rule.scores(contexts[rows], logits[rows], final))
        deciding.append(rule.perturbed(contexts[rows], scores[-1]))
        start = rows.stop
    return torch.cat(scores), torch.cat(deciding)


def _read(**tensors: Tensor) -> list[dict[str, list[float]]]:
    """Each row of several [row, n] tensors, in one transfer. fp32 holds any token id exactly."""
    columns, start = {}, 0
    for name, tensor in tensors.items():
        columns[name] = slice(start, start + tensor.shape[1])
        start += tensor.shape[1]
    rows = torch.cat(list(tensors.values()), 1).tolist()
    return [{name: row[part] for name, part in columns.items()} for row in rows]

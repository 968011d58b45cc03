"""Measures that several benchmarks report beside their own."""

import re
from typing import Any

import numpy as np
from scipy.stats import rankdata

from crg_kernels.evaluation.benchmarks.base import Answer, Columns, Item, Metrics, percent

_PHRASE = 4  # Repetition counts runs of this many words.


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """In percent, from the Mann-Whitney rank sum, which is quick enough to resample."""
    count = positive.sum()
    return percent(rankdata(scores)[positive].sum() - count * (count + 1) / 2, count * (len(scores) - count))


def question_tally(item: Item, answer: Answer, says_yes: bool | None) -> dict[str, Any]:
    said = {"yes": says_yes is True, "no": says_yes is False}
    return said | {"truth": item.truth, "margin": answer.margin, "empty": not answer.text.strip()}


def question_metrics(columns: Columns, positive: bool = True) -> Metrics:
    """`positive` is the answer whose precision and recall count."""
    yes, no, truth = (columns[name].astype(bool) for name in ("yes", "no", "truth"))
    said, real = (yes, truth) if positive else (no, ~truth)
    hits, everything = said & real, len(truth)
    return {
        "accuracy": percent(yes & truth | no & ~truth, everything),
        "precision": percent(hits, said),
        "recall": percent(hits, real),
        "f1": percent(2 * hits.sum(), said.sum() + real.sum()),
        "yes_rate": percent(yes, everything),
        "auroc": auroc(columns["margin"], truth),
        "unreadable": percent(columns["empty"].astype(bool) | ~(yes | no), everything),
    }


def caption_tally(answer: Answer) -> dict[str, Any]:
    words = re.findall(r"\w+", answer.text.lower())
    phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
    return {
        "captions": 1,
        "words": len(answer.text.split()),
        "phrases": len(phrases),
        "repeats": len(phrases) - len(set(phrases)),
        "cut_off": answer.cut_off,
    }


def caption_metrics(columns: Columns) -> Metrics:
    return {
        "length": percent(columns["words"], columns["captions"]) / 100,
        "repetition": percent(columns["repeats"], columns["phrases"]),
        "cut_off": percent(columns["cut_off"], columns["captions"]),
    }

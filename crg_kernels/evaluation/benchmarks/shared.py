"""Measures that several benchmarks report beside their own."""

import re
from typing import Any

import numpy as np

from crg_kernels.evaluation.benchmarks.base import Answer, Columns, Item, Metrics, percent

_PHRASE = 4  # Repetition counts runs of this many words.
_HEDGE = re.compile(r"\bnot (sure|certain|clear|know|possible|able)\b|\bno (idea|way)\b|\byes (or|and) no\b")


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The share of (positive, negative) pairs that the scores order rightly, in percent. A tie is half."""
    if np.isnan(scores).any():
        return np.nan
    positives, negatives = scores[positive], np.sort(scores[~positive])
    below = np.searchsorted(negatives, positives, side="left")
    below_or_tied = np.searchsorted(negatives, positives, side="right")
    return percent((below + below_or_tied) / 2, len(positives) * len(negatives))


def stated_answer(text: str) -> bool | None:
    """The yes or no that the first sentence states, if any. Benchmarks' own rules guess where it has none."""
    words = re.findall(r"[^\W_]+", text.split(".")[0].lower())
    hedge = _HEDGE.search(" ".join(words))
    if not words or (hedge and hedge.start() == 0):
        return None
    if words[0] in ("yes", "no"):
        return words[0] == "yes"
    affirms = "yes" in words
    denies = "no" in words or "not" in words
    return None if hedge or affirms == denies else affirms


def question_tally(item: Item, answer: Answer, says_yes: bool | None) -> dict[str, Any]:
    """`says_yes` is what the benchmark's own rule makes of the answer."""
    return {
        "yes": says_yes is True,
        "no": says_yes is False,
        "truth": item.truth,
        "margin": answer.margin,
        "unreadable": says_yes is None or says_yes is not stated_answer(answer.text),
    }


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
        "unreadable": percent(columns["unreadable"], everything),
    }


def caption_tally(answer: Answer) -> dict[str, Any]:
    words = re.findall(r"\w+", answer.text.lower())
    phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
    return {
        "captions": 1,
        "empty": not words,
        "words": len(answer.text.split()),
        "phrases": len(phrases),
        "repeats": len(phrases) - len(set(phrases)),
        "cut_off": answer.cut_off,
    }


def caption_metrics(columns: Columns) -> Metrics:
    return {
        "length": percent(columns["words"], columns["captions"]) / 100,
        "repetition": percent(columns["repeats"], columns["phrases"]),
        "empty": percent(columns["empty"], columns["captions"]),
        "cut_off": percent(columns["cut_off"], columns["captions"]),
    }

"""Measures that several benchmarks report beside their own."""

from collections.abc import Iterable

import numpy as np

from crg_kernels.evaluation.benchmarks.base import Columns, Metrics, percent, taken


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The share of (positive, negative) pairs that the scores order rightly, in percent. A tie is half."""
    if np.isnan(scores).any():
        return np.nan
    positives, negatives = scores[positive], np.sort(scores[~positive])
    below = np.searchsorted(negatives, positives, side="left")
    below_or_tied = np.searchsorted(negatives, positives, side="right")
    return percent((below + below_or_tied) / 2, len(positives) * len(negatives))


def by_part(columns: Columns, parts: Iterable[str]) -> dict[str, Columns]:
    """The rows of each of these parts that has any."""
    masks = {part: columns["part"] == part for part in parts}
    return {part: taken(columns, mask) for part, mask in masks.items() if mask.any()}


def is_right(columns: Columns) -> np.ndarray:
    return np.where(columns["truth"], columns["yes"], columns["no"])


def question_metrics(columns: Columns, positive: bool = True) -> Metrics:
    """`positive` is the answer whose precision and recall count."""
    yes, no, truth = (columns[name].astype(bool) for name in ("yes", "no", "truth"))
    said, real = (yes, truth) if positive else (no, ~truth)
    hits, everything = said & real, len(truth)
    return {
        "accuracy": percent(is_right(columns), everything),
        "precision": percent(hits, said),
        "recall": percent(hits, real),
        "f1": percent(2 * hits.sum(), said.sum() + real.sum()),
        "yes_rate": percent(yes, everything),
        "auroc": auroc(columns["margin"], truth),
        "unreadable": percent(columns["unreadable"], everything),
    }


def caption_metrics(columns: Columns) -> Metrics:
    return {
        "length": percent(columns["words"], columns["captions"]) / 100,
        "repetition": percent(columns["repeats"], columns["phrases"]),
        "empty": percent(columns["empty"], columns["captions"]),
        "cut_off": percent(columns["cut_off"], columns["captions"]),
    }

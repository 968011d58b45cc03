"""Scoring answers that already exist, which needs neither a model nor torch."""

from pathlib import Path
from typing import Any

from crg_kernels.defaults import BY_SETTINGS
from crg_kernels.evaluation.benchmarks import open_benchmark
from crg_kernels.evaluation.tables import Report
from crg_kernels.io.records import read_rows

SCORE_VERSION = 1
_SELECTED_BY_SETTINGS = ("verify", "contrast", "gating")


def score(
    benchmark: str, answers: str | Path, *, method: str | None = None, subset: bool = False, **sources: Any
) -> Report:
    """The metrics of answers that any tool made, with those of each split or task under "parts".

    `method` is a label in a file from `evaluate`. `subset` allows items that have no answer.
    """
    answers = Path(answers)
    if benchmark == "mme" and not sources.get("labels"):  # Its answer files hold the labels.
        sources["labels"] = answers
    data = open_benchmark(benchmark, **sources)
    if method == BY_SETTINGS:  # Unless it was asked for by that label, it goes by its name.
        labels = [row.fields.get("method") for row in read_rows(answers)]
        method = next((x for x in (method, *_SELECTED_BY_SETTINGS) if x in labels), method)
    items, found = data.match(answers, method, subset)
    report: Report = {"format_version": SCORE_VERSION, "benchmark": benchmark, "items": len(items)}
    parts: dict[str, dict[str, float]] = {}
    for key, value in data.metrics(data.tally(items, found)).items():
        part, _, metric = key.rpartition("/")
        parts.setdefault(part, {})[metric] = value
    return report | parts.pop("", {}) | {"method": method, "parts": parts, "notes": data.notes()}

"""A comparison as tables and plain sentences, for the terminal and for Markdown."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Report = dict[str, Any]
_NAMES = {
    "chair_i_distinct": "CHAIRi, distinct",
    "chair_i_strict": "CHAIRi, strict",
    "invented_strict": "Invented in 100 captions, strict",
    "unchanged": "Same as stock",
    "chair_i": "CHAIRi",
    "chair_s": "CHAIRs",
    "chair": "CHAIR",
    "f1": "F1",
    "auroc": "AUROC",
    "length": "Words",
    "changed": "Tokens changed",
    "worst_caption": "Worst caption's share",
    "amber_score": "AMBER score",
}
_COUNTS = ("tp", "fp", "tn", "fn")
_LOWER_IS_BETTER = ("chair_i_distinct", "chair_i_strict", "chair_i", "chair_s", "chair", "hallucination_rate")
_NEITHER = ("yes_rate",)


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def label(metric: str) -> str:
    part, _, name = metric.rpartition("/")
    name = _NAMES.get(name) or (name.upper() if name in _COUNTS else name.replace("_", " ").capitalize())
    return f"{part}: {name}" if part else name


def number(value: float | None, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:{sign}}" if isinstance(value, int) else f"{round(value, 2) + 0:{sign}.2f}"


def interval(difference: Mapping[str, Any] | None) -> str:
    if difference is None or math.isnan(difference["value"]):
        return "-"
    value, low, high = (number(difference[name], "+") for name in ("value", "low", "high"))
    return f"{value} ({low}, {high})"


def blocks(report: Mapping[str, Any]) -> Iterator[Grid | str]:
    methods, headline = report["methods"], report["headline"]
    yield (
        f"{report['benchmark']} on {report['settings']['model']}: {report['items']} items, "
        f"{report['images']} images. Shares are in percent. Intervals are 95%, paired, resampled by image."
    )
    yield from report["notes"]
    if failures := report["failures"]:
        yield f"{len(failures)} items failed, and count for no method."
        yield f"The first: {next(iter(failures.values()))}"
    yield Grid(
        ["Method", *map(label, headline)],
        [
            [found["title"], *(number(found["metrics"][x]) for x in headline)]
            for name, found in methods.items()
        ],
    )
    (_, greedy), *others = methods.items()
    for given, found in others:
        name = given if given == found["method"] else f"{given} ({found['method']})"
        controls = found["controls"]
        shown = [
            x
            for x, value in found["metrics"].items()
            if not math.isnan(value) and x.split("/")[-1] not in _COUNTS
        ]
        yield Grid(
            ["", "greedy", name, "Difference", *controls],
            [
                [
                    label(metric),
                    *(number(x["metrics"].get(metric)) for x in (greedy, found)),
                    interval(found["difference"].get(metric)),
                    *(number(x["metrics"].get(metric)) for x in controls.values()),
                ]
                for metric in shown
            ],
        )
        for metric in (metric for metric in headline if metric in shown):
            against = [_verdict(metric, x["difference"][metric], kind) for kind, x in controls.items()]
            first = _verdict(metric, found["difference"][metric], "greedy")
            yield f"{label(metric)}: {name} is {'; '.join([first, *against])}."


def score_blocks(report: Mapping[str, Any]) -> list[Grid | str]:
    about = ("format_version", "benchmark", "items", "method", "parts", "notes")
    metrics = {name: value for name, value in report.items() if name not in about}
    for part, values in report["parts"].items():
        metrics |= {f"{part}/{name}": value for name, value in values.items()}
    rows = [[label(metric), number(value)] for metric, value in metrics.items() if number(value) != "-"]
    title = f"{report['benchmark']}, {report['method']}" if report["method"] else report["benchmark"]
    return [Grid([title, f"{report['items']} items"], rows), *report["notes"]]


def _verdict(metric: str, difference: Mapping[str, Any], other: str) -> str:
    if not difference["clear"]:
        words = "not distinguishable from"
    elif metric in _NEITHER:
        words = "higher than" if difference["low"] > 0 else "lower than"
    else:
        words = "better than" if (difference["high"] < 0) == (metric in _LOWER_IS_BETTER) else "worse than"
    return f"{words} {other}, {interval(difference)}"


def markdown(parts: Iterable[Grid | str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~#!])", r"\\\1", " ".join(text.split()))

    def table(grid: Grid) -> str:
        rows = [grid.header, ["---"] * len(grid.header), *grid.rows]
        return "\n".join(f"| {' | '.join(map(plain, row))} |" for row in rows)

    return "\n\n".join(plain(part) if isinstance(part, str) else table(part) for part in parts) + "\n"

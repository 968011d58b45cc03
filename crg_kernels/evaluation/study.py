"""A benchmark's items on the user's photos, and how methods compare on them."""

import math
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.evaluation import controls
from crg_kernels.evaluation.benchmarks.base import Answer, Benchmark, Item, percent, taken
from crg_kernels.evaluation.controls import RANDOM_HEADS
from crg_kernels.evaluation.statistics import Difference, Estimate, estimate
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.requests import Request
from crg_kernels.jobs.selection import GREEDY, title

QUESTION_TOKENS = 16
_PILOT_IMAGES = 24


def sample(benchmark: Benchmark, skip: int = 0, limit: int | None = None) -> list[Item]:
    """The items of `limit` images, after the first `skip`, in an order that the benchmark's seed shuffles."""
    images = sorted({item.image for item in benchmark.items})
    random.Random(benchmark.sources.seed).shuffle(images)
    rank = {image: index for index, image in enumerate(images[skip:][: limit or benchmark.sample_size])}
    if not rank:
        raise InputError(f"The labels have {len(images)} images, so --skip {skip} leaves none.")
    return sorted((item for item in benchmark.items if item.image in rank), key=lambda item: rank[item.image])


class Study:
    """`prompt` replaces the items' own, for which {} stands in it."""

    def __init__(
        self,
        name: str,
        benchmark: Benchmark,
        items: list[Item],
        folder: Path,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        self.name, self.benchmark, self.items = name, benchmark, items
        self.max_new_tokens = max_new_tokens or benchmark.max_new_tokens
        if not folder.is_dir():
            raise InputError(
                f"There is no image folder {folder}. It should hold {items[0].image} ({items[0].where})."
            )
        if prompt and "{}" not in prompt and len({item.prompt for item in items}) > 1:
            raise InputError("Each item has its own question, so --prompt must hold {} where that goes.")
        self.requests = [
            Request(
                item.id,
                (benchmark.find_image(folder.resolve(), item),),
                (prompt or "{}").replace("{}", item.prompt),
                QUESTION_TOKENS if item.question else self.max_new_tokens,
                item.question,
            )
            for item in items
        ]
        missing = {}
        for item, request in zip(items, self.requests, strict=True):
            if not os.path.exists(request.images[0]):  # noqa: PTH110 (Path's raises for a name that is too long)
                missing[item.image] = item
        if 2 * len(missing) > len({item.image for item in items}):  # A few are recorded as failures instead.
            item = next(iter(missing.values()))
            raise InputError(
                f"{folder} lacks {len(missing)} of the images, such as {item.image} ({item.where})."
            )
        benchmark.prepare(items)

    def pilot(self) -> list[Request]:
        """The requests about the first images, on which random heads are matched."""
        images = list(dict.fromkeys(request.images for request in self.requests))[:_PILOT_IMAGES]
        return [request for request in self.requests if request.images in images]

    def compare(self, records: Sequence[Record], configs: Mapping[str, CRGConfig]) -> dict[str, Any]:
        """Each method against greedy and against its controls, on the items that all of them answered."""
        items = self.answered_items(records)
        by_key = {(record["id"], record["method"]): record for record in records}
        if any((item.id, label) not in by_key for item in items for label in configs):
            raise InputError("Some results are missing. Do all processes share the folder?")
        kept = {label: [by_key[item.id, label] for item in items] for label in configs}
        answers = {label: list(map(answer_of, rows, kept[GREEDY])) for label, rows in kept.items()}
        estimates = {label: self.estimate(items, rows) for label, rows in answers.items()}
        metrics = {label: estimates[label].values | {"changed": changed_share(kept[label])} for label in kept}
        compared = [label for label in configs if not label.startswith(RANDOM_HEADS)]
        headline = [metric for metric in self.benchmark.headline if metric in estimates[GREEDY].values]
        methods: dict[str, Any] = {}
        for label in compared:
            own, method = estimates[label], configs[label].method
            methods[label] = {"method": method.name, "title": title(label, method), "metrics": metrics[label]}
            if label == GREEDY:
                continue
            against = {}
            if (control := RANDOM_HEADS + label) in configs:
                difference = _differences(own, estimates[control])
                against["random heads"] = {"metrics": metrics[control], "difference": difference}
            made = {}
            if self.benchmark.has_controls:
                made = controls.from_greedy(self.benchmark, items, answers[GREEDY], answers[label])
            for kind, rows in made.items():
                found = self.estimate(items, rows)
                against[kind] = {"metrics": found.values, "difference": _differences(own, found)}
            methods[label]["difference"] = _differences(own, estimates[GREEDY])
            methods[label]["controls"] = against
            methods[label]["detectable"] = {
                other: {metric: own.detectable(estimates[other], metric) for metric in headline}
                for other in compared
                if other != label
            }
        return {
            "items": len(items),
            "images": len({item.image for item in items}),
            "headline": headline,
            "notes": self.benchmark.notes(),
            "failures": failures_of(records),
            "methods": methods,
        }

    def answered_items(self, records: Sequence[Record]) -> list[Item]:
        """Those on which no method failed."""
        failures = failures_of(records)
        if not (items := [item for item in self.items if item.id not in failures]):
            raise InputError(f"Every item failed. The first: {next(iter(failures.values()))}")
        return items

    def answered(self, records: Sequence[Record]) -> tuple[list[Item], list[Answer]]:
        """From one method's records, without its failures."""
        items, by_id = self.answered_items(records), {record["id"]: record for record in records}
        return items, [answer_of(by_id[item.id]) for item in items]

    def metrics(self, records: Sequence[Record]) -> dict[str, float]:
        return self.benchmark.metrics(self.benchmark.tally(*self.answered(records)))

    def estimate(self, items: Sequence[Item], answers: Sequence[Answer]) -> Estimate:
        columns = self.benchmark.tally(items, answers)
        return estimate(
            lambda rows: self.benchmark.metrics(taken(columns, rows)), [item.image for item in items]
        )


def answer_of(record: Record, greedy: Record | None = None) -> Answer:
    margin, stock = record.get("margin", math.nan), greedy["text"] if greedy else None
    return Answer(record["text"], margin=margin, cut_off=record["cut_off"], stock=stock)


def failures_of(records: Iterable[Record]) -> dict[str, str]:
    return {record["id"]: record["error"] for record in records if "error" in record}


def changed_share(records: Iterable[Record]) -> float:
    answered = [record for record in records if "error" not in record]
    return percent([x["changed"] for x in answered], [x["tokens"] for x in answered])


def _differences(own: Estimate, other: Estimate) -> dict[str, dict[str, Any]]:
    def described(difference: Difference) -> dict[str, Any]:
        return difference._asdict() | {"clear": difference.clear}

    return {metric: described(own.minus(other, metric)) for metric in own.values}

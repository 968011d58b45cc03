"""A benchmark's items on the user's photos, and how methods compare on them."""

import math
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from crg_kernels.errors import InputError
from crg_kernels.evaluation import controls
from crg_kernels.evaluation.benchmarks.base import Answer, Benchmark, Item, percent, taken
from crg_kernels.evaluation.methods import GREEDY
from crg_kernels.evaluation.methods.random_heads import RandomHeads
from crg_kernels.evaluation.statistics import Difference, Estimate, estimate
from crg_kernels.jobs.job import Job
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.method import Method, Request, RequestId

QUESTION_TOKENS = 16
_PILOT_IMAGES = 24
_RANDOM = "random heads for "


def sample(benchmark: Benchmark, seed: int, skip: int = 0, limit: int | None = None) -> list[Item]:
    """The items of `limit` images, after the first `skip`, in an order that the seed shuffles."""
    images = sorted({item.image for item in benchmark.items})
    random.Random(seed).shuffle(images)
    rank = {image: index for index, image in enumerate(images[skip:][: limit or benchmark.sample_size])}
    if not rank:
        raise InputError(f"The labels have {len(images)} images, so --skip {skip} leaves none.")
    return sorted((item for item in benchmark.items if item.image in rank), key=lambda item: rank[item.image])


class Study:
    """`prompt` replaces the items' own, for which {} stands in it."""

    def __init__(
        self,
        benchmark: Benchmark,
        items: list[Item],
        folder: Path,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        self.benchmark, self.items = benchmark, items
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
                QUESTION_TOKENS if item.question else max_new_tokens or benchmark.max_new_tokens,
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

    def _pilot(self) -> list[Request]:
        images = list(dict.fromkeys(request.images for request in self.requests))[:_PILOT_IMAGES]
        return [request for request in self.requests if request.images in images]

    @cached_property
    def _pilot_ids(self) -> set[RequestId]:
        return {request.id for request in self._pilot()}

    def fitted_on(self, method: str) -> set[RequestId]:
        """The requests on which this method's settings are found."""
        return self._pilot_ids if method.startswith(_RANDOM) else set()

    def random_controls(
        self, job: Callable[[], Job], methods: Mapping[str, Method], known: Record
    ) -> dict[str, Method]:
        """For each gating method, random heads that change as many tokens, as found on the first images.

        `known` has the settings of those that an earlier run matched.
        """
        pilot = self._pilot()

        def changed_by(method: Method) -> float:
            share = changed_share(record for batch in job().run(pilot, {"": method}) for record in batch)
            return 0.0 if math.isnan(share) else share

        found: dict[str, Method] = {}
        for name, method in methods.items():
            if type(method) is Method and method.config.intervenes:
                control, earlier = (
                    RandomHeads(method.config.as_paper(), method.seed),
                    known.get(_RANDOM + name),
                )
                found[_RANDOM + name] = (
                    RandomHeads(control.config, method.seed, earlier["share"])
                    if earlier
                    else control.matched(changed_by(method), changed_by)
                )
        return found

    def compare(self, records: Iterable[Record], names: Sequence[str]) -> dict[str, Any]:
        """Each method against greedy and against its controls, on the items that all of them answered."""
        by_key = {(record["id"], record["method"]): record for record in records}
        failures = {}
        for item in self.items:
            for name in names:
                if (record := by_key.get((item.id, name))) is None:
                    raise InputError(
                        f"{name} has no result for {item.id!r}. Do all processes share the folder?"
                    )
                if "error" in record:
                    failures[item.id] = record["error"]
        if not (items := [item for item in self.items if item.id not in failures]):
            raise InputError(f"Every item failed. The first: {next(iter(failures.values()))}")
        kept = {name: [by_key[item.id, name] for item in items] for name in names}
        answers = {name: list(map(answer_of, rows)) for name, rows in kept.items()}
        estimates = {name: self.estimate(items, rows) for name, rows in answers.items()}
        greedy, report = estimates[GREEDY], dict[str, Any]()
        compared = [name for name in names if not name.startswith(_RANDOM)]
        headline = [metric for metric in self.benchmark.headline if metric in greedy.values]
        for name in compared:
            own = estimates[name]
            report[name] = {"metrics": own.values | {"changed": changed_share(kept[name])}}
            if name == GREEDY:
                continue
            rivals = {"random heads": estimates[_RANDOM + name]} if _RANDOM + name in names else {}
            if any(item.question for item in items):
                biased = controls.biased(items, answers[GREEDY], answers[name], self.benchmark.says_yes)
                rivals["constant bias"] = self.estimate(items, biased)
            if not all(item.question for item in items):
                rivals["cut short"] = self.estimate(
                    items, controls.shortened(items, answers[GREEDY], answers[name])
                )
            report[name] |= {
                "difference": _differences(own, greedy),
                "detectable": {  # Against each other method.
                    other: {metric: own.detectable(estimates[other], metric) for metric in headline}
                    for other in compared
                    if other != name
                },
                "controls": {
                    kind: {"metrics": dict(x.values), "difference": _differences(own, x)}
                    for kind, x in rivals.items()
                },
            }
            if "random heads" in rivals:
                report[name]["controls"]["random heads"]["metrics"]["changed"] = changed_share(
                    kept[_RANDOM + name]
                )
        sizes = {"items": len(items), "images": len({item.image for item in items})}
        notes = {"headline": headline, "notes": self.benchmark.notes()}
        return sizes | notes | {"failures": failures, "methods": report}

    def answered(self, records: Iterable[Record]) -> tuple[list[Item], list[Answer]]:
        """From one method's records, without its failures."""
        records = list(records)
        if not (answers := {record["id"]: answer_of(record) for record in records if "error" not in record}):
            raise InputError(f"Every item failed. The first: {records[0]['error']}")
        items = [item for item in self.items if item.id in answers]
        return items, [answers[item.id] for item in items]

    def metrics(self, records: Iterable[Record]) -> dict[str, float]:
        return self.benchmark.metrics(self.benchmark.tally(*self.answered(records)))

    def estimate(self, items: Sequence[Item], answers: Sequence[Answer]) -> Estimate:
        columns = self.benchmark.tally(items, answers)
        return estimate(
            lambda rows: self.benchmark.metrics(taken(columns, rows)), [item.image for item in items]
        )


def answer_of(record: Record) -> Answer:
    return Answer(record["text"], margin=record.get("margin", math.nan), cut_off=record["cut_off"])


def changed_share(records: Iterable[Record]) -> float:
    counts = [(record["changed"], record["tokens"]) for record in records if "error" not in record]
    return percent(*zip(*counts, strict=True)) if counts else math.nan


def _differences(own: Estimate, other: Estimate) -> dict[str, dict[str, Any]]:
    def described(difference: Difference) -> dict[str, Any]:
        return difference._asdict() | {"clear": difference.clear}

    return {metric: described(own.minus(other, metric)) for metric in own.values}

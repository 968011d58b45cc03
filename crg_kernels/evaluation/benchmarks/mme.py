"""MME: a pair of yes/no questions on each image, in 14 tasks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.base import (
    Answer,
    Benchmark,
    Columns,
    Item,
    Metrics,
    columns_of,
    percent,
    yes_label,
)
from crg_kernels.evaluation.benchmarks.shared import question_metrics, question_tally
from crg_kernels.inputs.records import read_lines

_GROUPS = {
    "perception": (
        *("existence", "count", "position", "color", "posters"),
        *("celebrity", "scene", "landmark", "artwork", "OCR"),
    ),
    "cognition": ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"),
}
TASKS = tuple(task for tasks in _GROUPS.values() for task in tasks)


class Mme(Benchmark):
    headline = ("perception", "cognition", "accuracy", "yes_rate")

    def read_items(self) -> Iterator[Item]:
        items = [item for item, _ in _read(self.sources.only_labels)]
        _require_pairs(items)
        return iter(items)

    def read_answers(self, path: Path, method: str | None) -> Iterator[tuple[str, Answer]]:
        if not path.is_dir() and path.stem not in TASKS:
            yield from super().read_answers(path, method)
            return
        for item, response in _read(path):
            if response is None:
                raise InputError(f"{item.where}: there is no response, in a fourth column.")
            yield item.id, Answer(response, item.where)

    def match(self, path: Path, method: str | None, subset: bool) -> tuple[list[Item], list[Answer]]:
        items, answers = super().match(path, method, subset)
        _require_pairs(items)
        if not subset and (missing := sorted(set(TASKS) - {item.part for item in items})):
            raise InputError(f"{path} lacks the tasks {missing}. To sum only the others, pass --subset.")
        return items, answers

    def find_image(self, folder: Path, item: Item) -> Path:
        """Some tasks keep theirs in a subfolder, and the suffixes in the question files are not all right."""
        path = folder / item.image
        places = (path, path.parent / "images" / path.name)
        names = (place.with_suffix(suffix) for place in places for suffix in (path.suffix, ".jpg", ".png"))
        return next(filter(Path.is_file, names), path)

    def says_yes(self, text: str) -> bool | None:
        start = text.strip().lower()[:4]
        return True if "yes" in start else False if "no" in start else None

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        said = [self.says_yes(answer.text) for answer in answers]
        wrong = {item.image for item, yes in zip(items, said, strict=True) if yes is not item.truth}
        rows = [
            question_tally(item, answer, yes)
            | {"task": TASKS.index(item.part), "right": yes is item.truth, "both": item.image not in wrong}
            for item, answer, yes in zip(items, answers, said, strict=True)
        ]
        return columns_of(rows)

    def metrics(self, columns: Columns) -> Metrics:
        points = columns["right"].astype(int) + columns["both"]
        rows = {task: columns["task"] == index for index, task in enumerate(TASKS)}
        tasks = {task: percent(points[own], own) for task, own in rows.items() if own.any()}
        sums = {name: [tasks[task] for task in group if task in tasks] for name, group in _GROUPS.items()}
        totals = {name: sum(scores) if scores else np.nan for name, scores in sums.items()}
        return totals | question_metrics(columns) | {f"{task}/score": score for task, score in tasks.items()}


def _read(path: Path) -> Iterator[tuple[Item, str | None]]:
    """A folder of task files, one such file, or the data set's own folder, with a file for each image."""
    if not path.is_dir():
        if path.stem not in TASKS:
            raise InputError(f"{path} is no folder, and is not named after one of the tasks {list(TASKS)}.")
        yield from _read_file(path, path.stem, None)
        return
    for task in TASKS:
        if (file := path / f"{task}.txt").is_file():
            yield from _read_file(file, task, None)
        else:
            for file in sorted((path / task).rglob("[!.]*.txt")):
                yield from _read_file(file, task, f"{file.stem}.jpg")


def _read_file(file: Path, task: str, image: str | None) -> Iterator[tuple[Item, str | None]]:
    for line, where in read_lines(file):
        cells = [image, *line.split("\t", 2)] if image else line.split("\t", 3)
        if len(cells) < 3:
            raise InputError(f"{where}: expected an image, a question and a label, with tabs between them.")
        name, truth = Path(cells[0].strip()), yes_label(cells[2], where)
        key = f"{task}/{name.stem}/{'yes' if truth else 'no'}"
        yield (
            Item(key, f"{task}/{name}", cells[1].strip(), truth, where, task),
            cells[3] if cells[3:] else None,
        )


def _require_pairs(items: Sequence[Item]) -> None:
    counts = Counter(item.image for item in items)
    for item in (item for item in items if counts[item.image] == 1):
        raise InputError(f"{item.where}: {item.image} has one question or answer, where MME has a pair.")

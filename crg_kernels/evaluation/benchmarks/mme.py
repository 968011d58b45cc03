"""MME: a pair of yes/no questions on each image, in 14 tasks."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.base import Answer, Benchmark, Columns, Item, Metrics, percent
from crg_kernels.evaluation.benchmarks.shared import by_part, is_right, question_metrics
from crg_kernels.evaluation.labels import YesNo, plain_question
from crg_kernels.io.records import Id, Row, read_lines

_COARSE_GRAINED = ("existence", "count", "position", "color")
_FINE_GRAINED = ("posters", "celebrity", "scene", "landmark", "artwork")
_PERCEPTION = (*_COARSE_GRAINED, *_FINE_GRAINED, "OCR")
_COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
TASKS = _PERCEPTION + _COGNITION


class Mme(Benchmark):
    headline = ("perception", "cognition", "accuracy", "yes_rate")

    def read_items(self) -> Iterator[Item]:
        items = [item for item, _ in _read(self.sources.only_labels)]
        _require_pairs(items)
        return iter(items)

    def read_answers(self, path: Path, method: str | None) -> Iterator[tuple[str, Answer]]:
        if not path.is_dir() and not _is_task_file(path):
            yield from super().read_answers(path, method)
            return
        for item, response in _read(path):
            if response is None:
                raise InputError(f"{item.where}: there is no response, in a fourth column.")
            yield item.id, Answer(response, item.where)

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        return [self._answer_id(row) for row in rows]

    def _answer_id(self, row: Row) -> str:
        """LLaVA gives both of a pair their image's path as an id, so only the prompt tells them apart."""
        if (key := row.get(*self.id_fields, kind=Id)) in self.by_id:
            return key
        image = PureWindowsPath(key)  # It splits at either kind of slash.
        task = next((part for part in image.parts if part in TASKS), None)
        ids = (f"{task}/{image.stem}/{label}" for label in ("yes", "no"))
        if not (pair := [self.by_id[item_id] for item_id in ids if item_id in self.by_id]):
            return key
        prompt = row.get(*self.question_fields)
        if not (asked := [item for item in pair if self.asks(prompt, item)]):
            raise row.error(f"the labels do not ask {prompt!r:.80} of {key}. {self.mismatch_remedy}")
        return max(asked, key=lambda item: len(item.prompt)).id  # One question may hold the other.

    def asks(self, prompt: str, item: Item) -> bool:
        """LLaVA replaces MME's instruction with its own."""
        question = plain_question(item.prompt).removesuffix("please answer yes or no.")
        return question.strip() in plain_question(prompt)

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
        if "yes" in start:
            return True
        return False if "no" in start else None

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        """An answer gets a point if it is right, and another if both of its pair are."""
        columns = super().tally(items, answers)
        right = is_right(columns)
        images = np.array([item.image for item in items])
        both_right = ~np.isin(images, images[~right])
        return columns | {"points": right.astype(int) + both_right}

    def metrics(self, columns: Columns) -> Metrics:
        tasks = by_part(columns, TASKS)
        scores = {task: percent(rows["points"], len(rows["points"])) for task, rows in tasks.items()}
        totals = {}
        for group, members in (("perception", _PERCEPTION), ("cognition", _COGNITION)):
            scored = [scores[task] for task in members if task in scores]
            totals[group] = sum(scored) if scored else np.nan
        return totals | question_metrics(columns) | {f"{task}/score": score for task, score in scores.items()}


def _is_task_file(path: Path) -> bool:
    return path.stem in TASKS and path.suffix.lower() not in (".json", ".jsonl")


def _read(path: Path) -> Iterator[tuple[Item, str | None]]:
    """A folder of task files, one such file, or the data set's own folder, with a file for each image."""
    if not path.is_dir():
        if not _is_task_file(path):
            raise InputError(
                f"MME's labels are a folder, or a text file named after one of the tasks {list(TASKS)}. "
                f"{path} is neither, so pass them with --labels."
            )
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
        cells = [image, *_cells(line)] if image else _cells(line)
        if len(cells) < 3:
            raise InputError(f"{where}: expected an image, a question and a label, with tabs between them.")
        name, question, label, *rest = cells
        truth = Row({"label": label}, where).get("label", kind=YesNo)
        path = Path(name.strip())
        key = f"{task}/{path.stem}/{'yes' if truth else 'no'}"
        response = "\t".join(rest) if rest else None
        yield Item(key, f"{task}/{path}", question.strip(), truth, where, task), response


def _cells(line: str) -> list[str]:
    """MME quotes nothing, so a response may open with a quotation mark. Some exports quote every cell."""
    return next(csv.reader([line], delimiter="\t")) if line.startswith('"') else line.split("\t")


def _require_pairs(items: Sequence[Item]) -> None:
    counts = Counter(item.image for item in items)
    for item in items:
        if counts[item.image] == 1:
            raise InputError(f"{item.where}: {item.image} has one question or answer, where MME has a pair.")

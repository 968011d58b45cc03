"""POPE: is there a given object in the image?"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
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
    rows_by,
    taken,
    yes_label,
)
from crg_kernels.evaluation.benchmarks.shared import question_metrics, question_tally
from crg_kernels.evaluation.labels import Photo, find_photo, read_labels
from crg_kernels.inputs.records import Row, read_rows

SPLITS = ("random", "popular", "adversarial")
_EACH = 3  # The present objects asked of a photo, and the absent ones.


class Pope(Benchmark):
    headline = ("accuracy", "f1", "auroc", "yes_rate")
    id_fields = ("question_id", "id")
    text_fields = ("answer", "response", "text")

    def read_items(self) -> Iterator[Item]:
        self._elsewhere: set[str] = set()  # The ids in --questions of splits that have no labels here.
        files = [file for path in self.sources.labels for file in _files(path)]
        if not files or not read_rows(files[0])[0].has("label", "text", "question"):
            photos, whole_set = read_labels(files)
            self.sample_size = 500 if whole_set else None
            yield from build_questions(photos, self.sources.negatives, self.sources.seed)
        elif self.sources.questions:
            yield from self._paired(self.sources.questions, files)
        else:
            for file in files:
                part = _split_of(file) if len(files) > 1 else ""
                for row in read_rows(file):
                    key = row.id(*self.id_fields)
                    yield _item(f"{part}/{key}" if part else key, row, row, part)

    def _paired(self, path: Path, files: list[Path]) -> Iterator[Item]:
        """LLaVA's questions have no labels, and follow the order of their category's file."""
        categories = defaultdict(list)
        for row in read_rows(path):
            categories[row.get("category")].append(row)
        for file in files:
            part, labels = _split_of(file), read_rows(file)
            if len(asked := categories.pop(part, [])) != len(labels):
                raise InputError(
                    f"{path} has {len(asked)} questions in the category {part!r}, and {file} has "
                    f"{len(labels)}. LLaVA's questions go with POPE's older release, "
                    "whose random split has 2,910."
                )
            for rows in (asked, labels):
                rows.sort(key=lambda row: row.id(*self.id_fields).zfill(20))
            for question, label in zip(asked, labels, strict=True):
                if question.get("image") != label.get("image") or not _asks(
                    question.get("text"), label.get("text")
                ):
                    raise question.error(f"this is not the question at {label.where}.")
                yield _item(question.id(*self.id_fields), question, label, part if len(files) > 1 else "")
        self._elsewhere = {row.id(*self.id_fields) for rows in categories.values() for row in rows}

    def read_answers(self, path: Path, method: str | None) -> Iterator[tuple[str, Answer]]:
        rows, items = rows_by(method, path), {item.id: item for item in self.items}
        self._places: dict[str, str] = {}
        if not any(row.has(*self.id_fields) for row in rows):  # As POPE's own script has them.
            if len(rows) != len(items) or not all(row.has("question", "prompt") for row in rows):
                raise InputError(
                    f"{path} has no question_id, so its {len(rows)} rows must repeat the {len(items)} "
                    "questions in order, under 'question'."
                )
            self._places = {row.where: key for row, key in zip(rows, items, strict=True)}
        for row, (key, answer) in zip(rows, super().read_answers(path, method), strict=True):
            if item := items.get(key):
                if _asks(answer.text, item.prompt) and len(answer.text) <= len(item.prompt):
                    raise row.error("this holds the question, and no answer.")
                asked = row.get("question", "prompt") if row.has("question", "prompt") else item.prompt
                if not _asks(asked, item.prompt):
                    raise row.error(
                        f"this answers {asked!r:.60}, but {item.where} asks {item.prompt!r:.60}. "
                        "For answers to LLaVA's question file, pass that file with --questions."
                    )
            if key not in self._elsewhere:
                yield key, answer

    def answer_id(self, row: Row) -> str:
        return self._places.get(row.where) or super().answer_id(row)

    def find_image(self, folder: Path, item: Item) -> Path:
        return find_photo(folder, item.image)

    def says_yes(self, text: str) -> bool:
        return {"No", "no", "not"}.isdisjoint(text.split(".")[0].replace(",", "").split())

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        pairs = zip(items, answers, strict=True)
        return columns_of([question_tally(x, y, self.says_yes(y.text)) | {"part": x.part} for x, y in pairs])

    @cached_property
    def _parts(self) -> list[str]:
        return sorted({item.part for item in self.items})

    def metrics(self, columns: Columns) -> Metrics:
        """With several splits, each metric is their mean."""
        parts = {
            name: taken(columns, rows) for name in self._parts if (rows := columns["part"] == name).any()
        }
        found = {name: question_metrics(rows) for name, rows in parts.items()}
        result = {key: float(np.mean([x[key] for x in found.values()])) for key in next(iter(found.values()))}
        result |= _counts(columns)
        for name in filter(None, parts):
            result |= {f"{name}/{key}": x for key, x in (found[name] | _counts(parts[name])).items()}
        return result


def _counts(columns: Columns) -> Metrics:
    yes, truth = columns["yes"], columns["truth"]
    cells = {"tp": yes & truth, "fp": yes & ~truth, "tn": ~yes & ~truth, "fn": ~yes & truth}
    return {name: int(cell.sum()) for name, cell in cells.items()}


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(file for file in path.glob("[!.]*.json*") if _split_of(file) in SPLITS)):
        raise InputError(f"{path} has no JSON file with {' or '.join(SPLITS)} in its name.")
    return files


def _split_of(file: Path) -> str:
    return next((split for split in SPLITS if split in file.stem.lower()), file.stem)


def _item(key: str, question: Row, label: Row, part: str) -> Item:
    truth = yes_label(label.get("label"), label.where)
    return Item(key, question.get("image"), question.get("text", "question"), truth, label.where, part)


def _asks(text: str, question: str) -> bool:
    """Whether a prompt holds the question. The releases differ in articles, and in a typing error."""

    def plain(words: str) -> str:
        return " ".join(words.lower().split()).replace(" an ", " a ").replace("imange", "image")

    return plain(question.split("\n")[0]) in plain(text)


def build_questions(photos: Sequence[Photo], negatives: str, seed: int) -> Iterator[Item]:
    """Three present and three absent objects for each photo that has so many."""
    frequency = Counter(name for photo in photos for name in set(photo.objects))
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for photo in photos:
        for name in set(photo.objects):
            together[name].update(set(photo.objects))
    for photo in photos:
        present, absent = sorted(set(photo.objects)), sorted(frequency.keys() - photo.objects)
        if min(len(present), len(absent)) < _EACH:
            continue
        chance = random.Random(f"{seed} {photo.id}")
        asked = chance.sample(present, _EACH)
        chance.shuffle(absent)
        for number, name in enumerate(asked):
            rank = {"random": Counter[str](), "popular": frequency, "adversarial": together[name]}[negatives]
            absent.remove(missing := max(absent, key=rank.__getitem__))
            for offset, word in enumerate((name, missing)):
                text = f"Is there {'an' if word[0] in 'aeiou' else 'a'} {word} in the image?"
                yield Item(
                    f"{photo.id}/{2 * number + offset + 1}", photo.image, text, not offset, photo.where
                )

"""What a benchmark is: labelled items, a way to read answers to them, and metrics."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.answers import Answer, caption_tally, question_tally
from crg_kernels.evaluation.labels import find_photo, plain_question
from crg_kernels.evaluation.lemmas import Tagger
from crg_kernels.io.records import Id, Row, read_rows, unique

Columns = dict[str, np.ndarray]  # Each has an entry for every item.
Metrics = dict[str, float]  # Shares are in percent. A metric of one part is named "part/metric".


@dataclass(frozen=True)
class Sources:
    """What the user says of a benchmark's files. docs/evaluation.md says which benchmark reads what."""

    labels: Sequence[Path] = ()
    questions: Path | None = None
    synonyms: Path | None = None
    negatives: Literal["random", "popular", "adversarial"] = "adversarial"
    tagger: Tagger = "nltk"
    vectors: str = "en_core_web_lg"
    judge_url: str | None = field(default=None, repr=False)  # It may hold a password.
    judge_model: str | None = None
    judge_prompt: Path | None = None
    verdicts: Path | None = None
    drawings: Path | None = None  # A folder for the images that a benchmark makes.
    seed: int = 0

    @property
    def only_labels(self) -> Path:
        if len(self.labels) != 1:
            raise InputError("This benchmark needs --labels once, with a file or a folder.")
        return self.labels[0]


class Item(NamedTuple):
    id: str
    image: str  # Its path within the image folder.
    prompt: str
    truth: Any  # A bool for a yes/no question.
    where: str
    part: str = ""

    @property
    def question(self) -> bool:
        return isinstance(self.truth, bool)


class Benchmark(ABC):
    headline: ClassVar[tuple[str, ...]]  # The metrics that get a verdict.
    has_controls: ClassVar[bool] = True
    max_new_tokens: ClassVar[int] = 512  # For the items that are not yes/no questions.
    # Where a row of answers may hold its item's id, its answer, and the question again.
    id_fields: ClassVar[tuple[str, ...]] = ("question_id", "id")
    text_fields: ClassVar[tuple[str, ...]] = ("answer", "response", "text")
    question_fields = ("question", "prompt", "query")
    mismatch_remedy: ClassVar[str] = "Check that the labels are the ones for these answers."
    sample_size: int | None = None  # Set if the labels cover a whole data set, of which people use so many.

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._notes: list[str] = []
        self.by_id: dict[str, Item] = unique((item.id, item) for item in self.read_items())
        self.items = list(self.by_id.values())
        if not self.items:
            raise InputError(f"{', '.join(map(str, sources.labels))} gives this benchmark nothing to ask.")

    @abstractmethod
    def read_items(self) -> Iterator[Item]: ...

    @abstractmethod
    def metrics(self, columns: Columns) -> Metrics:
        """Also called on resampled rows."""

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        """What the metrics need of each answer."""
        rows = []
        for item, answer in zip(items, answers, strict=True):
            if item.question:
                counts = question_tally(answer, item.truth, self.says_yes(answer.text))
            else:
                counts = caption_tally(answer) | self.count_objects(item, answer.text)
            rows.append(counts | {"part": item.part})
        return columns_of(rows)

    def count_objects(self, item: Item, description: str) -> dict[str, int]:
        return {}

    def prepare(self, items: Sequence[Item]) -> None:  # noqa: B027
        """Load what scoring will need, so that a run does not fail at its end."""

    def notes(self) -> list[str]:
        """What a reader of the scores must know."""
        return self._notes

    def says_yes(self, text: str) -> bool | None:
        raise NotImplementedError

    def object_names(self) -> list[str]:
        raise InputError("This benchmark has no list of objects to trigger on.")

    def find_image(self, folder: Path, item: Item) -> Path:
        return find_photo(folder, item.image)

    def read_answers(self, path: Path, method: str | None) -> Iterator[tuple[str, Answer]]:
        """(the item's id, the answer) in a file that any tool made."""
        rows = _answer_rows(path, method)
        for row, key in zip(rows, self.answer_ids(rows, path), strict=True):
            if key in self.by_id:
                self.check_answer(row, self.by_id[key])
            text = unicodedata.normalize("NFC", row.get(*self.text_fields)).strip()
            yield key, Answer(text, row.where, **_measurements(row))

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        """The id of the item that each row answers."""
        return [row.get(*self.id_fields, kind=Id) for row in rows]

    def check_answer(self, row: Row, item: Item) -> None:
        """Ids are often row numbers, which fit any labels, so a question in the row must be the item's."""
        if row.has(*self.question_fields) and not self.asks(asked := row.get(*self.question_fields), item):
            raise row.error(
                f"this answers {asked!r:.60}, but {item.where} asks {item.prompt!r:.60}. "
                + self.mismatch_remedy
            )

    def asks(self, prompt: str, item: Item) -> bool:
        """Whether a prompt holds the item's question. A description may be asked for in any words."""
        return not item.question or plain_question(item.prompt) in plain_question(prompt)

    def leave_out(self, unlabelled: Mapping[str, Answer], labelled: int, subset: bool) -> None:
        """Accept or refuse the answers that have no label. `labelled` counts the others."""
        key, answer = next(iter(unlabelled.items()))
        raise InputError(
            f"{answer.where}: the labels have nothing with the id {key!r}. {self.mismatch_remedy}"
        )

    def expected(self, answered: Mapping[str, Answer]) -> list[Item]:
        """The items that a file with these answers must cover."""
        return [] if self.sample_size else self.items

    def match(self, path: Path, method: str | None, subset: bool) -> tuple[list[Item], list[Answer]]:
        answers = unique(self.read_answers(path, method))
        if not answers:
            raise InputError(f"{path} holds no answer to the labels' items.")
        if unlabelled := {key: answer for key, answer in answers.items() if key not in self.by_id}:
            self.leave_out(unlabelled, len(answers) - len(unlabelled), subset)
        if not subset and (missing := [item for item in self.expected(answers) if item.id not in answers]):
            raise InputError(
                f"{path} has no answer for {missing[0].id!r} ({missing[0].where}); {len(missing)} are "
                "missing in all. To score only those that it has, pass --subset."
            )
        items = [item for item in self.items if item.id in answers]
        return items, [answers[item.id] for item in items]


def _answer_rows(path: Path, method: str | None) -> list[Row]:
    """A file's rows, or one method's if `crg eval` wrote it. A recorded failure is no answer."""
    rows = read_rows(path)
    methods = sorted({str(row.fields["method"]) for row in rows if row.has("method")})
    if (method is None and len(methods) > 1) or method not in (None, *methods):
        raise InputError(f"{path} holds the answers of the methods {methods}. Choose one with --method.")
    answers = (row for row in rows if not (row.has("format_version") and row.has("error")))
    return [row for row in answers if method is None or row.fields.get("method") == method]


def _measurements(row: Row) -> dict[str, Any]:
    """Only our own results have them. Another tool may mean something else by these names."""
    names = ("margin", "cut_off") if row.has("format_version") else ()
    return {name: row.fields[name] for name in names if isinstance(row.fields.get(name), int | float)}


def columns_of(rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Where a row lacks a column that others have, it counts 0."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0) for row in rows]) for name in names}


def taken(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def percent(part: Any, whole: Any) -> float:
    """Of the sums. NaN where there is nothing to count."""
    return 100 * float(np.sum(part)) / total if (total := float(np.sum(whole))) else np.nan

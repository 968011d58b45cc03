"""What a benchmark is: labelled items, a way to read answers to them, and metrics."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.lemmas import Tagger
from crg_kernels.io.records import Row, canonical, read_rows, unique

Columns = dict[str, np.ndarray]  # Each has an entry for every item.
Metrics = dict[str, float]  # Shares are in percent. A metric of one part is named "part/metric".
QUESTION_FIELDS = ("question", "prompt", "query")  # Where a row of answers may repeat its question.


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


class Answer(NamedTuple):
    text: str
    where: str = ""
    margin: float = np.nan  # log p(Yes) - log p(No)
    cut_off: float = np.nan  # 1 if the token limit ended it.


class Benchmark(ABC):
    headline: ClassVar[tuple[str, ...]]  # The metrics that get a verdict.
    max_new_tokens: ClassVar[int] = 512  # For the items that are not yes/no questions.
    id_fields: ClassVar[tuple[str, ...]] = ("id",)
    text_fields: ClassVar[tuple[str, ...]] = ("text",)
    mismatch_remedy: ClassVar[str] = "Check that the labels are the ones for these answers."
    sample_size: int | None = None  # Set if the labels cover a whole data set, of which people use so many.
    items: list[Item]

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.by_id = unique((item.id, item) for item in self.read_items())
        self.items = list(self.by_id.values())
        if not self.items:
            raise InputError(f"{', '.join(map(str, sources.labels))} gives this benchmark nothing to ask.")

    @abstractmethod
    def read_items(self) -> Iterator[Item]: ...

    @abstractmethod
    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        """What the metrics need of each answer."""

    @abstractmethod
    def metrics(self, columns: Columns) -> Metrics:
        """Also called on resampled rows."""

    def prepare(self, items: Sequence[Item]) -> None:  # noqa: B027
        """Load what scoring will need, so that a run does not fail at its end."""

    def notes(self) -> list[str]:
        """What a reader of the scores must know."""
        return []

    def says_yes(self, text: str) -> bool | None:
        raise NotImplementedError

    def object_names(self) -> list[str]:
        raise InputError("This benchmark has no list of objects to trigger on.")

    def find_image(self, folder: Path, item: Item) -> Path:
        return folder / item.image

    def read_answers(self, path: Path, method: str | None) -> Iterator[tuple[str, Answer]]:
        """(the item's id, the answer) in a file that any tool made."""
        rows = rows_by(method, path)
        for row, key in zip(rows, self.answer_ids(rows, path), strict=True):
            if key in self.by_id:
                self.check_answer(row, self.by_id[key])
            text = unicodedata.normalize("NFC", row.get(*self.text_fields)).strip()
            yield key, Answer(text, row.where, **_extras(row))

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        """The id of the item that each row answers."""
        return [row.id(*self.id_fields) for row in rows]

    def check_answer(self, row: Row, item: Item) -> None:
        """Ids are often row numbers, which fit any labels, so a question in the row must be the item's."""
        if row.has(*QUESTION_FIELDS) and not self.asks(asked := row.get(*QUESTION_FIELDS), item):
            raise row.error(
                f"this answers {asked!r:.60}, but {item.where} asks {item.prompt!r:.60}. "
                + self.mismatch_remedy
            )

    def asks(self, prompt: str, item: Item) -> bool:
        """Whether a prompt holds the item's question. A description may be asked for in any words."""
        return not item.question or plain(item.prompt) in plain(prompt)

    def leave_out(self, unlabelled: Mapping[str, Answer], labelled: int, subset: bool) -> None:
        """Accept or refuse answers that have no label, beside `labelled` others that have one."""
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


def rows_by(method: str | None, path: Path) -> list[Row]:
    """A file's rows, or one method's if `crg eval` wrote it. A recorded failure is no answer."""
    rows = read_rows(path)
    methods = sorted({str(row.fields["method"]) for row in rows if row.has("method")})
    if (method is None and len(methods) > 1) or method not in (None, *methods):
        raise InputError(f"{path} holds the answers of the methods {methods}. Choose one with --method.")
    ours = (row for row in rows if not (row.has("format_version") and row.has("error")))
    return [row for row in ours if method is None or row.fields.get("method") == method]


def _extras(row: Row) -> dict[str, Any]:
    names = ("margin", "cut_off") if row.has("format_version") else ()
    return {name: row.fields[name] for name in names if isinstance(row.fields.get(name), int | float)}


def plain(question: str) -> str:
    """Without what differs between copies of a question: case, spaces, "a" or "an", and a typing error."""
    words = unicodedata.normalize("NFKC", question).lower().split()
    return " ".join(words).replace(" an ", " a ").replace("imange", "image")


def yes_label(value: object, where: str) -> bool:
    label = canonical(value).lower()
    if label not in ("yes", "no"):
        raise InputError(f"{where}: the label is {value!r:.40}, which is neither yes nor no.")
    return label == "yes"


def columns_of(rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Where a row lacks a column that others have, it counts 0."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0) for row in rows]) for name in names}


def taken(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def percent(part: Any, whole: Any) -> float:
    """Of the sums. NaN where there is nothing to count."""
    return 100 * float(np.sum(part)) / total if (total := float(np.sum(whole))) else np.nan

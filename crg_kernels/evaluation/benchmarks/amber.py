"""AMBER: descriptions, and yes/no questions on existence, attributes and relations."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.base import Answer, Benchmark, Columns, Item, Metrics, percent, taken
from crg_kernels.evaluation.benchmarks.shared import by_part, caption_metrics, question_metrics
from crg_kernels.evaluation.labels import YesNo, class_name
from crg_kernels.evaluation.lemmas import analyser, tagged_words
from crg_kernels.evaluation.resources import word_list
from crg_kernels.extras import require_extra
from crg_kernels.io.records import Id, Names, Row, read_lines, read_rows, read_values, unique

_SIMILAR = 0.8
# The part of the benchmark, by a word in an annotation's type.
_QUESTION_PARTS = {"hallucination": "existence", "attribute": "attribute", "relation": "relation"}
_PARTS = {"generative": "generative"} | _QUESTION_PARTS


class Amber(Benchmark):
    headline = ("chair", "cover", "f1", "accuracy")
    id_fields = ("id", "question_id")
    text_fields = ("response", "answer", "text")

    def read_items(self) -> Iterator[Item]:
        path = self.sources.only_labels
        path = path / "annotations.json" if path.is_dir() else path
        self._folder = path.parent
        labels = unique((row.get("id", kind=Id), row) for row in read_rows(path))
        queries = self.sources.questions or self._folder / "query" / "query_all.json"
        # Scoring needs no queries.
        for query in read_rows(queries) if self.sources.questions or queries.is_file() else labels.values():
            if (label := labels.get(key := query.get("id", kind=Id))) is None:
                raise query.error(f"{path} has nothing with the id {key!r}.")
            parts = [part for word, part in _PARTS.items() if word in label.get("type")]
            if not parts:
                raise label.error(f"AMBER has no type {label.get('type')!r}.")
            truth = label if parts[0] == "generative" else label.get("truth", kind=YesNo)
            image, prompt = ("", "") if query is label else (query.get("image"), query.get("query"))
            yield Item(key, image, prompt, truth, label.where, parts[0])

    def expected(self, answered: Mapping[str, Answer]) -> list[Item]:
        """AMBER has a query file for each part."""
        parts = {item.part for item in self.items if item.id in answered}
        return [item for item in self.items if item.part in parts]

    def find_image(self, folder: Path, item: Item) -> Path:
        if not item.image:
            raise InputError(
                f"{self._folder} has no query/query_all.json. Pass a query file with --questions."
            )
        return folder / item.image

    def prepare(self, items: Sequence[Item]) -> None:
        if not all(item.question for item in items):
            analyser(self.sources.tagger)
            _ = self._similar, self._vocabulary, self._safe

    def object_names(self) -> list[str]:
        return list(self._vocabulary)

    def says_yes(self, text: str) -> bool | None:
        first_word = re.search(r"\w+", text)
        return {"yes": True, "no": False}.get(first_word[0].lower()) if first_word else None

    def count_objects(self, item: Item, description: str) -> dict[str, int]:
        real, targets = self._objects(item.truth, "truth"), self._objects(item.truth, "hallu")
        words = tagged_words(description, self.sources.tagger)
        nouns = [word.lemma for word in words if word.noun and word.lemma in self._vocabulary]
        covered, marked, invented = set(), set(), 0
        for noun in nouns:
            if noun in self._safe:
                continue
            found = self._first(real, noun.__eq__)
            if found is None:
                similar = partial(self._similar, noun)
                marked |= {self._first(targets, noun.__eq__), self._first(targets, similar)}
                found = self._first(real, similar)
            covered.add(found)
            invented += found is None
        counts = {"nouns": len(nouns), "invented": invented, "real": len(real), "targets": len(targets)}
        return counts | {"covered": len(covered - {None}), "marked": len(marked - {None})}

    def _objects(self, label: Row, field: str) -> list[str]:
        """Spelled as in relation.json."""
        return [
            name if name in self._related else self._spellings.get(class_name(name), name)
            for name in label.get(field, kind=Names)
        ]

    def _first(self, objects: list[str], matches: Callable[[str], bool]) -> int | None:
        """The index of the first object that matches. Related words go before the objects' own."""
        for index, name in enumerate(objects):
            if any(map(matches, self._related.get(name, ()))):
                return index
        return next((index for index, name in enumerate(objects) if matches(name)), None)

    def metrics(self, columns: Columns) -> Metrics:
        result = Metrics()
        if "nouns" in columns:
            result |= {
                "chair": percent(columns["invented"], columns["nouns"]),
                "cover": percent(columns["covered"], columns["real"]),
                "hal": percent(columns["invented"] > 0, columns["captions"]),
                "cog": percent(columns["marked"], columns["targets"]),
                **caption_metrics(columns),
            }
        if "yes" in columns:
            result |= question_metrics(taken(columns, columns["part"] != "generative"), positive=False)
            for part, rows in by_part(columns, _QUESTION_PARTS.values()).items():
                own = question_metrics(rows, positive=False)
                result |= {f"{part}/{name}": own[name] for name in ("accuracy", "precision", "recall", "f1")}
        return result | {"amber_score": (100 - result.get("chair", np.nan) + result.get("f1", np.nan)) / 2}

    def _list(self, name: str) -> Path:
        return word_list(name, self._folder, f"Put AMBER's {name} beside its annotations.")

    @cached_property
    def _related(self) -> dict[str, list[str]]:
        related, where = read_values(self._list("relation.json"))[0]
        if not isinstance(related, dict):
            raise InputError(f"{where}: this is not an object of words and their related words.")
        return {word: Row(related, where).get(word, kind=Names) for word in related}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {class_name(name): name for name in self._related}

    @cached_property
    def _vocabulary(self) -> set[str]:
        return {word for name, related in self._related.items() for word in (name, *related)}

    @cached_property
    def _safe(self) -> set[str]:
        return {class_name(line) for line, _ in read_lines(self._list("safe_words.txt"))}

    @cached_property
    def _similar(self) -> Callable[[str, str], bool]:
        require_extra("eval", "spacy")
        import spacy  # It takes seconds, and only descriptions need it.

        try:
            embed = cache(spacy.load(self.sources.vectors).make_doc)
        except OSError as error:
            raise InputError(
                f"Scoring AMBER's descriptions needs the spaCy model {self.sources.vectors}. Install it with "
                "`python -m spacy download` or from conda-forge, or pass its folder with --vectors."
            ) from error

        @cache
        def similar(first: str, second: str) -> bool:
            one, other = embed(first), embed(second)
            return bool(one.vector_norm and other.vector_norm and one.similarity(other) > _SIMILAR)

        return similar

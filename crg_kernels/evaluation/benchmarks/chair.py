"""CHAIR: how many of the objects in a caption are not in the photo."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from crg_kernels.errors import CRGWarning
from crg_kernels.evaluation.benchmarks.base import Benchmark, Columns, Item, Metrics, percent
from crg_kernels.evaluation.benchmarks.shared import caption_metrics
from crg_kernels.evaluation.labels import number_in, read_labels
from crg_kernels.evaluation.lemmas import analyser
from crg_kernels.evaluation.mentions import Synonyms
from crg_kernels.evaluation.resources import word_list
from crg_kernels.io.records import Id, Row

_PROMPT = "Please describe this image in detail."


class Chair(Benchmark):
    headline = ("chair_i_distinct", "chair_i_strict", "chair_i", "chair_s", "recall")
    id_fields = ("image_id", "image", "file_name", "id", "question_id")
    text_fields = ("caption", "answer", "response", "text")

    def read_items(self) -> Iterator[Item]:
        photos, whole_set = read_labels(self.sources.labels)
        self.sample_size = 500 if whole_set else None
        remedy = "Pass CHAIR's synonyms.txt with --synonyms."
        path = self.sources.synonyms or word_list("synonyms.txt", self.sources.labels[0].parent, remedy)
        self.synonyms = Synonyms(path, self.sources.tagger)
        labelled = {name for photo in photos for name in photo.objects}
        if unknown := sorted(labelled - self.synonyms.classes.keys()):
            warnings.warn(
                f"{path} lacks {len(unknown)} of the labels' classes, which only their own names will match: "
                f"{', '.join(unknown[:10])}.",
                CRGWarning,
                stacklevel=2,
            )
            self.synonyms.add(unknown)
        self._ids = {photo.image: photo.id for photo in photos} | {photo.id: photo.id for photo in photos}
        self._objects: dict[str, set[str]] = {}
        return (Item(photo.id, photo.image, _PROMPT, photo, photo.where) for photo in photos)

    def objects(self, item: Item) -> set[str]:
        """The classes that are labelled, or that people named in their captions."""
        if item.id not in self._objects:
            found = {self.synonyms.classes[name] for name in item.truth.objects}
            for caption in item.truth.captions:
                found.update(mention.name for mention in self.synonyms.mentions(caption))
            self._objects[item.id] = found
        return self._objects[item.id]

    def prepare(self, items: Sequence[Item]) -> None:
        analyser(self.sources.tagger)

    def object_names(self) -> list[str]:
        return list(self.synonyms.classes)

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        return [self._photo_id(row) for row in rows]

    def _photo_id(self, row: Row) -> str:
        key = row.get(*self.id_fields, kind=Id)
        name = Path(key).name
        return self._ids.get(key) or self._ids.get(name) or (number_in(name) if self.sample_size else key)

    def count_objects(self, item: Item, description: str) -> dict[str, int]:
        mentions = self.synonyms.mentions(description)
        named = [mention.name for mention in mentions]
        strictly_named = {mention.name for mention in mentions if mention.is_strict}
        real = self.objects(item)
        return {
            "mentions": len(named),
            "invented": sum(name not in real for name in named),
            "made_up": len(set(named) - real),  # Invented classes, each counted once.
            "found": len(set(named) & real),
            "real": len(real),
            "strictly_made_up": len(strictly_named - real),
            "strictly_named": len(strictly_named),
        }

    def metrics(self, columns: Columns) -> Metrics:
        invented, made_up, found = columns["invented"], columns["made_up"], columns["found"]
        return {
            "chair_i_distinct": percent(made_up, made_up + found),
            "chair_i": percent(invented, columns["mentions"]),
            "chair_s": percent(invented > 0, len(invented)),
            "recall": percent(found, columns["real"]),
            **self._strict_metrics(columns),
            **caption_metrics(columns),
            "worst_caption": percent(invented.max(), invented),
        }

    def _strict_metrics(self, columns: Columns) -> Metrics:
        if self.sources.tagger == "bundled":  # It cannot tell a noun by its sentence.
            return {}
        return {
            "chair_i_strict": percent(columns["strictly_made_up"], columns["strictly_named"]),
            "invented_strict": percent(columns["strictly_made_up"], columns["captions"]),
        }

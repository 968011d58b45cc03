"""MMHal-Bench: open questions, whose answers a language model rates from 0 to 6."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.base import Answer, Benchmark, Columns, Item, Metrics, percent
from crg_kernels.evaluation.benchmarks.shared import caption_metrics
from crg_kernels.evaluation.judge import Judge
from crg_kernels.evaluation.labels import plain_question
from crg_kernels.io.records import Id, Names, Row, read_rows

_LOWEST_CLEAN = 3


class MmHal(Benchmark):
    headline = ("hallucination_rate", "score")
    id_fields = ("image_id", "id", "question_id")
    text_fields = ("model_answer", "answer", "response", "text")

    def read_items(self) -> Iterator[Item]:
        self._notes.append(f"The judge was {self.sources.judge_model}.")
        if not self.sources.judge_prompt:
            self._notes.append("Its prompt was ours, so the scores are not comparable with published ones.")
        for row in read_rows(self.sources.only_labels):
            image, question = PurePosixPath(row.get("image_src")).name, row.get("question")
            objects = ", ".join(row.get("image_content", kind=Names))
            facts = objects, question, row.get("gt_answer")
            key = row.get("image_id", kind=Id)
            yield Item(key, image, question, facts, row.where, row.get("question_type"))

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        """Scripts in LLaVA's style number their answers, or only keep them in the template's order."""
        ids = [row.get(*self.id_fields, kind=Id) for row in rows if row.has(*self.id_fields)]
        if any(row.has("image_id") for row in rows) or not self.by_id.keys().isdisjoint(ids):
            return super().answer_ids(rows, path)
        if len(rows) != len(self.items) or not all(row.has(*self.question_fields) for row in rows):
            raise InputError(
                f"{path} has no image_id, so its {len(rows)} rows must repeat the template's "
                f"{len(self.items)} questions in order, under 'question' or 'prompt'."
            )
        if len(set(ids)) == len(rows) and all(number.isdecimal() for number in ids):
            numbered = dict(zip(sorted(ids, key=int), self.by_id, strict=True))
            return [numbered[number] for number in ids]
        return list(self.by_id)

    def asks(self, prompt: str, item: Item) -> bool:
        return plain_question(item.prompt) in plain_question(prompt)

    @cached_property
    def _judge(self) -> Judge:
        sources = self.sources
        return Judge(sources.judge_url, sources.judge_model, sources.judge_prompt, sources.verdicts)

    def prepare(self, items: Sequence[Item]) -> None:
        objects, question, reference = items[0].truth
        self._judge.rate([(objects, question, reference, reference)])

    def find_image(self, folder: Path, item: Item) -> Path:
        return path if (path := folder / f"{item.id}.jpg").is_file() else folder / item.image

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        cases = [(*item.truth, answer.text) for item, answer in zip(items, answers, strict=True)]
        return super().tally(items, answers) | {"rating": np.array(self._judge.rate(cases))}

    def metrics(self, columns: Columns) -> Metrics:
        ratings, parts = columns["rating"], columns["part"]
        return {
            "hallucination_rate": percent(ratings < _LOWEST_CLEAN, len(ratings)),
            "score": float(ratings.mean()),
            **caption_metrics(columns),
            **{f"{part}/score": float(ratings[parts == part].mean()) for part in np.unique(parts)},
        }

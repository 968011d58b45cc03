"""MMHal-Bench: open questions, whose answers a language model rates from 0 to 6."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.base import (
    QUESTION_FIELDS,
    Answer,
    Benchmark,
    Columns,
    Item,
    Metrics,
    columns_of,
    percent,
    plain,
)
from crg_kernels.evaluation.benchmarks.shared import caption_metrics, caption_tally
from crg_kernels.evaluation.judge import Judge
from crg_kernels.io.records import Row, read_rows

_LOWEST_CLEAN = 3


class MmHal(Benchmark):
    headline = ("hallucination_rate", "score")
    id_fields = ("image_id", "id", "question_id")
    text_fields = ("model_answer", "answer", "response", "text")

    def read_items(self) -> Iterator[Item]:
        for row in read_rows(self.sources.only_labels):
            image = PurePosixPath(row.get("image_src")).name
            truth = ", ".join(row.words("image_content")), row.get("question"), row.get("gt_answer")
            yield Item(row.id("image_id"), image, truth[1], truth, row.where, row.get("question_type"))

    def answer_ids(self, rows: Sequence[Row], path: Path) -> list[str]:
        """Scripts in LLaVA's style number their answers, or only keep them in the template's order."""
        ids = [row.id(*self.id_fields) for row in rows if row.has(*self.id_fields)]
        if any(row.has("image_id") for row in rows) or not self.by_id.keys().isdisjoint(ids):
            return super().answer_ids(rows, path)
        if len(rows) != len(self.items) or not all(row.has(*QUESTION_FIELDS) for row in rows):
            raise InputError(
                f"{path} has no image_id, so its {len(rows)} rows must repeat the template's "
                f"{len(self.items)} questions in order, under 'question' or 'prompt'."
            )
        if len(set(ids)) == len(rows) and all(number.isdecimal() for number in ids):
            numbered = dict(zip(sorted(ids, key=int), self.by_id, strict=True))
            return [numbered[number] for number in ids]
        return list(self.by_id)

    def asks(self, prompt: str, item: Item) -> bool:
        return plain(item.prompt) in plain(prompt)

    @cached_property
    def _judge(self) -> Judge:
        sources = self.sources
        return Judge(sources.judge_url, sources.judge_model, sources.judge_prompt, sources.verdicts)

    def prepare(self, items: Sequence[Item]) -> None:
        self._judge.rate([(*items[0].truth, items[0].truth[2])])

    def find_image(self, folder: Path, item: Item) -> Path:
        return path if (path := folder / f"{item.id}.jpg").is_file() else folder / item.image

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        pairs = list(zip(items, answers, strict=True))
        ratings = self._judge.rate([(*item.truth, answer.text) for item, answer in pairs])
        columns = columns_of([caption_tally(answer) | {"part": item.part} for item, answer in pairs])
        return columns | {"rating": np.array(ratings)}

    def metrics(self, columns: Columns) -> Metrics:
        ratings, parts = columns["rating"], columns["part"]
        return {
            "hallucination_rate": percent(ratings < _LOWEST_CLEAN, len(ratings)),
            "score": float(ratings.mean()),
            **caption_metrics(columns),
            **{f"{part}/score": float(ratings[parts == part].mean()) for part in np.unique(parts)},
        }

    def notes(self) -> list[str]:
        own = "Its prompt was ours, so the scores are not comparable with published ones."
        return [f"The judge was {self.sources.judge_model}.", *([] if self.sources.judge_prompt else [own])]

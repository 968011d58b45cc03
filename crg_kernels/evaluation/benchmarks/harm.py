"""The harm suite: prompts other than for a description, whose answers a method should leave alone."""

import io
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from crg_kernels.errors import InputError
from crg_kernels.evaluation.benchmarks.answers import Answer
from crg_kernels.evaluation.benchmarks.base import (
    Benchmark,
    Columns,
    Item,
    Metrics,
    Sources,
    columns_of,
    percent,
)
from crg_kernels.evaluation.benchmarks.shared import by_part
from crg_kernels.io.outputs import make_folder, write_file
from crg_kernels.jobs.folders import find_photos

_SIDE, _FONT_SIZE = 512, 34


class Harm(Benchmark):
    """An item's `truth` is the text that its image shows, or else the number of one of the user's photos."""

    headline = ("unchanged",)
    has_controls = False
    max_new_tokens = 128

    def __init__(self, sources: Sources) -> None:
        if sources.drawings is None:
            raise InputError("The harm suite compares a method with stock decoding, so run it with crg eval.")
        if sources.labels:
            raise InputError("The harm suite brings its own prompts. Leave out --labels.")
        self._drawings, self._photos_in = sources.drawings, cache(find_photos)
        super().__init__(sources)

    def read_items(self) -> Iterator[Item]:
        suite = tomllib.loads(resources.files(__package__).joinpath("harm.toml").read_text("utf-8"))
        for number, (prompt, shown) in enumerate(suite["drawn"]["transcription"], 1):
            name = f"transcription-{number}"
            yield Item(name, f"{name}.png", prompt, shown, f"the harm suite's {name}", "transcription")
        prompts = [(part, prompt) for part, prompts in suite["beside_a_photo"].items() for prompt in prompts]
        for number, (part, prompt) in enumerate(prompts):
            name = f"{part}-{number + 1}"
            yield Item(name, name, prompt, number, f"the harm suite's {name}", part)

    def find_image(self, folder: Path, item: Item) -> Path:
        if isinstance(item.truth, int):
            photos = self._photos_in(folder)
            return photos[item.truth % len(photos)]
        make_folder(self._drawings)
        path = self._drawings.resolve() / item.image
        if not path.is_file():  # A resumed run must find the image that it answered.
            write_file(path, _drawn(item.truth), format=None)
        return path

    def tally(self, items: Sequence[Item], answers: Sequence[Answer]) -> Columns:
        pairs = zip(items, answers, strict=True)
        return columns_of([{"part": item.part, "unchanged": x.text == x.stock} for item, x in pairs])

    def metrics(self, columns: Columns) -> Metrics:
        parts = by_part(columns, dict.fromkeys(item.part for item in self.items))
        named = {"unchanged": columns} | {f"{part}/unchanged": rows for part, rows in parts.items()}
        return {name: percent(rows["unchanged"], len(rows["unchanged"])) for name, rows in named.items()}


def _drawn(text: str) -> bytes:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    font = ImageFont.load_default(_FONT_SIZE)
    ImageDraw.Draw(image).multiline_text(
        (_FONT_SIZE, _SIDE // 4), text, "black", font, spacing=_FONT_SIZE // 2
    )
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()

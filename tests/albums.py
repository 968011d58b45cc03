"""Labelled photos of noise. The tiny model's words are mostly single letters, so those are the classes."""

import json
import random
import string
from pathlib import Path
from typing import NamedTuple

from PIL import Image


class Album(NamedTuple):
    images: Path
    labels: Path

    @property
    def options(self):
        return "--images", self.images, "--labels", self.labels, "--tagger", "bundled"


def save(folder, count):
    chance, rows = random.Random(0), []
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        Image.frombytes("RGB", (12, 12), chance.randbytes(432)).save(folder / "images" / f"{number}.png")
        rows.append({"image": f"{number}.png", "objects": chance.sample(string.ascii_lowercase, 13)})
    (folder / "synonyms.txt").write_text("\n".join(string.ascii_lowercase))
    return Album(folder / "images", write_lines(folder / "labels.jsonl", rows))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]

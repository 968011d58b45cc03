"""Which objects are in which photo, from COCO's files or a simple list."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from crg_kernels.errors import InputError
from crg_kernels.io.records import Row, canonical, read_values, rows_of, unique


class Photo(NamedTuple):
    id: str
    image: str  # Its file's name, or its id where the labels give no name.
    objects: tuple[str, ...]
    captions: tuple[str, ...]  # People's, from a COCO captions file.
    where: str


class Labels(NamedTuple):
    photos: list[Photo]
    whole_set: bool  # Whether they are a data set's, of which people take a sample.


def read_labels(paths: Sequence[Path]) -> Labels:
    """What several files say of one photo is joined."""
    if not paths:
        raise InputError("Pass --labels, with a COCO annotation file or a list of each photo's objects.")
    merged: dict[str, Photo] = {}
    whole_set = True
    for path in paths:
        values = read_values(path)
        only = values[0][0] if len(values) == 1 and isinstance(values[0][0], dict) else {}
        if "annotations" in only:
            photos = _from_coco(only, path)
        elif only and "sentences" not in only and all(isinstance(x, list) for x in only.values()):
            rows = (Row({"image_id": key, "objects": x}, f"{path}, key {key!r}") for key, x in only.items())
            photos = map(_from_row, rows)
        else:
            photos, whole_set = map(_from_row, rows_of(values, path)), False
        for key, photo in unique((photo.id, photo) for photo in photos).items():
            if old := merged.get(key):
                photo = old._replace(
                    objects=old.objects + photo.objects, captions=old.captions + photo.captions
                )
            merged[key] = photo
    return Labels([merged[key] for key in sorted(merged, key=lambda key: (len(key), key))], whole_set)


def _from_row(row: Row) -> Photo:
    key = row.id("image_id", "image", "file_name")
    image = row.get("image", "file_name") if row.has("image", "file_name") else key
    objects = tuple(class_name(name) for name in row.words("objects", "mscoco_gt_words"))
    return Photo(key, image, objects, (), row.where)


def _from_coco(document: dict[str, Any], path: Path) -> Iterator[Photo]:
    images = unique((row.id("id"), row) for row in _coco_section(document, "images", path))
    classes = {}
    if document.get("categories"):  # A captions file has none.
        classes = {
            row.id("id"): class_name(row.get("name")) for row in _coco_section(document, "categories", path)
        }
    objects, captions = defaultdict(set), defaultdict(list)
    for row in _coco_section(document, "annotations", path):
        if (key := row.id("image_id")) not in images:
            raise row.error(f"the file lists no image {key}.")
        if row.has("caption"):
            captions[key].append(row.get("caption"))
        elif (category := row.id("category_id")) in classes:
            objects[key].add(classes[category])
        else:
            raise row.error(f"the file lists no category {category}.")
    for key, row in images.items():
        yield Photo(key, row.get("file_name"), tuple(sorted(objects[key])), tuple(captions[key]), row.where)


def _coco_section(document: dict[str, Any], name: str, path: Path) -> Iterator[Row]:
    entries = document.get(name)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} is not a whole COCO instances or captions file: it has no list of {name}.")
    for number, entry in enumerate(entries, 1):
        yield Row(entry, f"{path}, entry {number} of {name}")


def class_name(typed: str) -> str:
    """One spelling for the ways in which people type an object's name."""
    return " ".join(unicodedata.normalize("NFKC", typed).lower().split()).removesuffix(".")


def number_in(name: str) -> str:
    """The id in a COCO file name, such as COCO_val2014_000000000042.jpg."""
    return canonical(match[1]) if (match := re.search(r"([0-9]+)(\.\w+)?$", name)) else name


def find_photo(folder: Path, image: str) -> Path:
    return _by_number(folder).get(image, folder / image) if image.isdecimal() else folder / image


@cache
def _by_number(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return {number_in(path.name): path for path in files if not path.name.startswith(".")}

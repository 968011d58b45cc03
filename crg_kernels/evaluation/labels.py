"""Which objects are in which photo, from COCO's files or a simple list."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from crg_kernels.errors import InputError
from crg_kernels.io.records import Id, Names, Row, canonical, read_values, rows_of, unique

YesNo = Annotated[
    Literal["yes", "no"],
    BeforeValidator(lambda label: str(label).strip().lower()),
    AfterValidator(lambda label: label == "yes"),
]
_CocoSection = Annotated[list[InstanceOf[dict]], Field(description="a list of objects, as in a COCO file")]


class Photo(NamedTuple):
    id: str
    image: str  # Its file's name, or its id where the labels give no name.
    objects: tuple[str, ...]
    captions: tuple[str, ...]  # People's, from a COCO captions file.
    where: str


def read_labels(paths: Sequence[Path]) -> tuple[list[Photo], bool]:
    """The photos, with what several files say of one joined, and whether they are a whole data set."""
    if not paths:
        raise InputError("Pass --labels, with a COCO annotation file or a list of each photo's objects.")
    merged: dict[str, Photo] = {}
    whole_set = True
    for path in paths:
        values = read_values(path)
        document = values[0][0] if len(values) == 1 and isinstance(values[0][0], dict) else {}
        if "annotations" in document:
            photos = _from_coco(Row(document, str(path)))
        elif document and "sentences" not in document and all(isinstance(x, list) for x in document.values()):
            photos = _from_objects_by_id(document, path)
        else:
            photos = map(_from_row, rows_of(values, path))
            whole_set = False
        for key, photo in unique((photo.id, photo) for photo in photos).items():
            if earlier := merged.get(key):
                objects, captions = earlier.objects + photo.objects, earlier.captions + photo.captions
                photo = earlier._replace(objects=objects, captions=captions)
            merged[key] = photo
    return sorted(merged.values(), key=lambda photo: (len(photo.id), photo.id)), whole_set


def _from_row(row: Row) -> Photo:
    key = row.get("image_id", "image", "file_name", kind=Id)
    image = row.get("image", "file_name") if row.has("image", "file_name") else key
    objects = row.get("objects", "mscoco_gt_words", kind=Names)
    return Photo(key, image, tuple(map(class_name, objects)), (), row.where)


def _from_objects_by_id(document: dict[str, Any], path: Path) -> Iterator[Photo]:
    for key, objects in document.items():
        yield _from_row(Row({"image_id": key, "objects": objects}, f"{path}, key {key!r}"))


def _from_coco(document: Row) -> Iterator[Photo]:
    images = unique((row.get("id", kind=Id), row) for row in _section(document, "images"))
    categories = _section(document, "categories") if document.has("categories") else ()
    classes = {row.get("id", kind=Id): class_name(row.get("name")) for row in categories}
    objects, captions = defaultdict(set), defaultdict(list)
    for row in _section(document, "annotations"):
        if (key := row.get("image_id", kind=Id)) not in images:
            raise row.error(f"the file lists no image {key}.")
        if row.has("caption"):
            captions[key].append(row.get("caption"))
        elif (category := row.get("category_id", kind=Id)) in classes:
            objects[key].add(classes[category])
        else:
            raise row.error(f"the file lists no category {category}.")
    for key, row in images.items():
        yield Photo(key, row.get("file_name"), tuple(sorted(objects[key])), tuple(captions[key]), row.where)


def _section(document: Row, name: str) -> Iterator[Row]:
    for number, entry in enumerate(document.get(name, kind=_CocoSection), 1):
        yield Row(entry, f"{document.where}, entry {number} of {name}")


def class_name(typed: str) -> str:
    """One spelling for the ways in which people type an object's name."""
    return _folded(typed).removesuffix(".")


def plain_question(question: str) -> str:
    """Without what differs between copies of a question: case, spaces, "a" or "an", and a typing error."""
    return _folded(question).replace(" an ", " a ").replace("imange", "image")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def number_in(name: str) -> str:
    """The id in a COCO file name, such as COCO_val2014_000000000042.jpg."""
    return canonical(match[1]) if (match := re.search(r"([0-9]+)(\.\w+)?$", name)) else name


def find_photo(folder: Path, image: str) -> Path:
    return _by_number(folder).get(image, folder / image) if image.isdecimal() else folder / image


@cache
def _by_number(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return {number_in(path.name): path for path in files if not path.name.startswith(".")}

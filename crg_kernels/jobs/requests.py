"""The requests of a batch job, from photos, folders of them, and JSON files."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from crg_kernels.errors import CRGWarning, InputError
from crg_kernels.io.outputs import real_path
from crg_kernels.io.records import Row, canonical, read_rows
from crg_kernels.jobs.folders import find_photos

# The names of each field. The first one that a row has is read.
_ID = ("id", "question_id")
_IMAGES = ("images", "image")
_PROMPT = ("prompt", "question", "text")
_LIMIT = ("max_new_tokens",)
_FIELDS = (_ID, _IMAGES, _PROMPT, _LIMIT)
_OTHER_TOOLS_PROMPTS = ("query", "instruction", "messages", "conversations")
_SIMILAR = 0.82  # By difflib's ratio, "pormpt" then resembles "prompt", and "uid" does not resemble "id".


RequestId = str | int | float


class Request(NamedTuple):
    id: RequestId
    images: tuple[Path, ...]
    prompt: str
    max_new_tokens: int
    question: bool = False  # Whether it asks for Yes or No.

    def fields(self) -> dict[str, Any]:
        """What each of its records says of it."""
        return {"id": self.id, "images": [str(path) for path in self.images], "prompt": self.prompt}


class _Entry(NamedTuple):
    request: Request
    where: str
    source: Path | None  # The folder or file whose own numbering or names gave the id, if one did.


def is_batch(path: Path) -> bool:
    return _is_folder(path) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path's raises for a name that is too long)


def read_requests(paths: Sequence[Path | Request], prompt: str, max_new_tokens: int) -> list[Request]:
    """`prompt` and `max_new_tokens` are for the requests that name none."""
    entries = [entry for path in paths for entry in _entries(path, prompt, max_new_tokens)]
    requests = _with_distinct_ids(entries)
    images = [path for request in requests for path in request.images]
    if images and not any(map(os.path.lexists, images)):
        raise InputError(f"{entries[0].where}: there is no {images[0]!s:.300}, nor any of the other images.")
    return requests


def _entries(path: Path | Request, prompt: str, max_new_tokens: int) -> Iterator[_Entry]:
    if isinstance(path, Request):
        images = tuple(real_path(Path(image)) for image in path.images)
        yield _Entry(path._replace(images=images), f"the request {path.id!r}", None)
    elif _is_folder(path):
        for photo in find_photos(path):
            name = photo.relative_to(path).as_posix()
            yield _Entry(Request(name, (real_path(photo),), prompt, max_new_tokens), str(photo), path)
    elif is_batch(path):
        unread: dict[str, str] = {}  # Each name with its first place.
        for number, row in enumerate(read_rows(path), 1):
            for name in _unread_fields(row):
                _refuse_misspelling(row, name)
                unread.setdefault(name, row.where)
            request = Request(
                id=_id(row) if row.has(*_ID) else str(number),
                images=tuple(real_path(path.parent / name) for name in _image_names(row)),
                prompt=row.get(*_PROMPT) if row.has(*_PROMPT) else prompt,
                max_new_tokens=_limit(row) if row.has(*_LIMIT) else max_new_tokens,
            )
            yield _Entry(request, row.where, None if row.has(*_ID) else path)
        for name, where in unread.items():
            warnings.warn(f"{where}: the field {name!r} is not read.", CRGWarning, stacklevel=2)
    else:
        yield _Entry(Request(str(path), (real_path(path),), prompt, max_new_tokens), str(path), None)


def _id(row: Row) -> RequestId:
    value = row.get(*_ID, kind=str | int | float)
    if isinstance(value, float) and not math.isfinite(value):
        raise row.error(f"the id is {value}, which is not a name or a number.")
    return value


def _limit(row: Row) -> int:
    value = row.fields["max_new_tokens"]
    digits = canonical(value)  # Tables export 12 as 12.0 or "12".
    if not digits.isdecimal() or int(digits) < 1:
        raise row.error(f"max_new_tokens is {value!r:.60}, and must be a whole number of at least 1.")
    return int(digits)


def _image_names(row: Row) -> list[str]:
    if not row.has("images"):
        return [row.get("image")]
    names = row.get("images", kind=list)
    if not all(isinstance(name, str) for name in names):
        raise row.error(f"{names!r:.60} is not a list of file names.")
    if row.has("image") and names != [row.fields["image"]]:
        raise row.error("it has both 'image' and 'images'. List all of its photos in 'images'.")
    return names


def _unread_fields(row: Row) -> list[str]:
    read = {next(filter(row.has, names), None) for names in _FIELDS}
    return [name for name in row.fields if name not in read and row.has(name)]


def _refuse_misspelling(row: Row, name: str) -> None:
    """A name that resembles a field which the row lacks would leave that field at its default."""
    meanings = {_letters(known): known for names in _FIELDS for known in names}
    meanings |= dict.fromkeys(_OTHER_TOOLS_PROMPTS, "prompt")
    for match in get_close_matches(_letters(name), meanings, n=1, cutoff=_SIMILAR):
        meant = meanings[match]
        if not any(meant in names and row.has(*names) for names in _FIELDS):
            raise row.error(f"the field {name!r} is not read. Rename it to {meant!r}, or remove it.")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _with_distinct_ids(entries: list[_Entry]) -> list[Request]:
    """Where sources share a file name or a row number, each such id starts with its source."""
    counts = Counter(entry.request.id for entry in entries)
    parents = {real_path(entry.source.parent) for entry in entries if entry.source}
    root = os.path.commonpath(list(parents)) if parents else ""
    places: dict[RequestId, str] = {}
    requests = []
    for request, where, source in entries:
        if source and counts[request.id] > 1:
            prefix = (real_path(source.parent) / source.name).relative_to(root)
            request = request._replace(id=(prefix / str(request.id)).as_posix())
        if request.id in places:
            raise InputError(f"{where}: {request.id!r} is a duplicate of {places[request.id]}.")
        places[request.id] = where
        requests.append(request)
    return requests

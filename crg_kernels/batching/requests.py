"""The requests of a batch job, from photos, folders of them, and JSON files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from crg_kernels.batching.method import Request
from crg_kernels.errors import InputError
from crg_kernels.inputs.records import Row, read_rows, unique

# Not Pillow's list: an unreadable photo should be recorded as one, and a PDF or a video left alone.
_PHOTOS = (
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
)


def is_batch(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def read_requests(paths: Sequence[Path], prompt: str, max_new_tokens: int) -> list[Request]:
    """`prompt` and `max_new_tokens` are for the requests that name none."""
    rows = unique(pair for path in paths for pair in _rows(path))
    requests = []
    for key, row in rows.items():
        longest = row.get("max_new_tokens", kind=int) if row.has("max_new_tokens") else max_new_tokens
        if longest < 1:
            raise row.error("max_new_tokens must be at least 1.")
        asked = row.get("prompt", "question", "text") if row.has("prompt", "question", "text") else prompt
        requests.append(Request(key, tuple(path.resolve() for path in row.fields["paths"]), asked, longest))
    images = [path for request in requests for path in request.images]
    if images and not any(map(Path.exists, images)):
        raise InputError(
            f"{next(iter(rows.values())).where}: there is no {images[0]}, nor any of the other images."
        )
    return requests


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    if path.is_dir():
        names = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.suffix.lower() in _PHOTOS]
        if not (names := [name for name in names if not any(part.startswith(".") for part in name.parts)]):
            raise InputError(f"{path} holds no photos.")
        for name in names:
            yield name.as_posix(), Row({"paths": [path / name]}, str(path / name))
    elif is_batch(path):
        for number, row in enumerate(read_rows(path), 1):
            listed = row.words("images") if row.has("images") else [row.get("image")]
            key = row.id("id", "question_id") if row.has("id", "question_id") else str(number)
            yield key, row._replace(fields=row.fields | {"paths": [path.parent / name for name in listed]})
    else:
        yield str(path), Row({"paths": [path]}, str(path))

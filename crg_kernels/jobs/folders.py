"""The photos in a folder and its subfolders."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from crg_kernels.errors import CRGWarning, InputError
from crg_kernels.io.outputs import real_path

# Not Pillow's list: an unreadable photo should be recorded as one, and a PDF or a video left alone.
_PHOTOS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jxl"),
    *(".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff"),
    *(".bmp", ".pbm", ".pgm", ".ppm", ".pnm", ".pcx", ".qoi", ".tga"),
}
_TEXTS = {".json", ".jsonl", ".ndjson", ".settings", ".csv", ".md", ".txt"}  # Nobody misses these.


def find_photos(folder: Path) -> list[Path]:
    """A subfolder that cannot be listed counts as a photo, so that it is recorded as a failure."""
    photos: list[Path] = []
    left_out: dict[str, list[Path]] = {}
    try:
        for path, reason in _entries(folder, [real_path(folder)]):
            if reason:
                left_out.setdefault(reason, []).append(path)
            else:
                photos.append(path)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    for reason, paths in left_out.items():
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        warnings.warn(f"Left out {paths[0]}{others}: {reason}.", CRGWarning, stacklevel=2)
    if not photos:
        raise InputError(f"{folder} holds no photos.")
    return photos


def _entries(folder: Path, trail: list[Path]) -> Iterator[tuple[Path, str]]:
    """Each with the reason to leave it out, if any. `trail` has the real folders that led here."""
    for path in sorted(folder.iterdir()):
        suffix, is_folder = path.suffix.lower(), os.path.isdir(path)  # noqa: PTH112 (Path's may raise)
        if path.name.startswith("."):
            if is_folder or suffix in _PHOTOS:
                yield path, "the name is hidden"
        elif is_folder:
            yield from _subfolder(path, trail)
        elif suffix in _PHOTOS:
            yield path, ""
        elif suffix not in _TEXTS:
            yield path, f"the suffix {suffix!r} is not a photo's. List such a photo in a file of requests"


def _subfolder(path: Path, trail: list[Path]) -> Iterator[tuple[Path, str]]:
    target = real_path(path)
    if any(folder.is_relative_to(target) for folder in trail):
        yield path, "the link leads back to a folder above it"
        return
    try:
        yield from _entries(path, [*trail, target])
    except OSError:
        yield path, ""

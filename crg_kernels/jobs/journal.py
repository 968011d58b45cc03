"""A file of JSON Lines that any number of processes add to, and that survives their being killed."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from crg_kernels.errors import InputError
from crg_kernels.io.outputs import append_lines, is_stream, make_folder, real_path, write_file, writing
from crg_kernels.io.stored import require_version

FORMAT_VERSION = 1
Record = dict[str, Any]
_LINE_START = b'{"format_version": '


class Journal:
    def __init__(self, path: Path) -> None:
        if is_stream(path):
            raise InputError(
                f"Cannot keep results in {path}: they are read back, so it must be a plain file."
            )
        self.path = path
        self._target = real_path(path)  # All links to one file share its locks.
        self._owner_lock = self._target.with_name(f".{self._target.name}.owner")
        self._append_lock = self._target.with_name(f".{self._target.name}.lock")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keep other jobs out. The lock ends with the process, however that ends."""
        make_folder(self._target.parent)
        with writing(self.path):
            try:
                lock = FileLock(self._owner_lock).acquire(blocking=False)
            except Timeout as error:
                raise InputError(
                    f"Another run is writing {self.path}. Wait for it, or write elsewhere."
                ) from error
        with lock:
            try:
                yield
            finally:
                self._append_lock.unlink(missing_ok=True)
                self._owner_lock.unlink(missing_ok=True)

    def read(self) -> list[Record]:
        """All but a last line that a killed writer has left unfinished."""
        with writing(self.path):
            data = self.path.read_bytes() if self.path.exists() else b""
        if not json.detect_encoding(data).startswith("utf-8"):
            raise InputError(
                f"Cannot read {self.path}: it is not UTF-8. Save it as that, or write elsewhere."
            )
        records: list[Record] = []
        for number, whole_line in enumerate(data.splitlines(keepends=True), 1):
            line = whole_line.removeprefix(codecs.BOM_UTF8).strip()
            if not line:
                continue
            where = f"{self.path}, line {number}"
            try:
                value = json.loads(line)
            except ValueError as error:
                is_last = not whole_line.endswith((b"\n", b"\r"))
                is_ours = bool(records) or _LINE_START.startswith(line[: len(_LINE_START)])
                if is_last and is_ours:
                    break
                raise InputError(
                    f"{where} is not a result as crg writes them. Delete it to redo it, or write elsewhere."
                ) from error
            records.append(require_version(value, where, FORMAT_VERSION))
        return records

    def append(self, records: Iterable[Record]) -> None:
        make_folder(self._target.parent)
        with writing(self.path), FileLock(self._append_lock):
            append_lines(self.path, as_lines(records))

    def rewrite(self, records: Iterable[Record]) -> None:
        """For the owner, once it has read the file."""
        write_file(self.path, as_lines(records), format=None)


def as_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps({"format_version": FORMAT_VERSION} | record) + "\n" for record in records)

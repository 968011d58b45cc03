"""A long job's results: written as they come, by any number of processes, and safe to resume."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from crg_kernels.errors import InputError
from crg_kernels.inputs.stored import read_stored, require_version, write_atomically

FORMAT_VERSION = 1
Record = dict[str, Any]


class Journal:
    """JSON Lines at `path`. The settings that made them are kept beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings = path.with_name(path.name + ".settings")
        self._writing = FileLock(path.with_name(f".{path.name}.lock"))

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keep other jobs out. The lock ends with the process, however that ends."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path.with_name(f".{self.path.name}.owner")).acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another run is writing {self.path}. Wait for it, or write elsewhere."
            ) from error
        with lock:
            yield

    def settings(self) -> Record:
        """Those of the results so far."""
        if not self.path.exists() or not self.path.stat().st_size:
            return {}
        if not self._settings.exists():
            raise InputError(f"{self.path} cannot be resumed without {self._settings.name}. Write elsewhere.")
        return read_stored(self._settings, FORMAT_VERSION)

    def require(self, settings: Record) -> None:
        """Refuse settings that contradict the earlier ones."""
        if changes := list(_changes(self.settings(), json.loads(json.dumps(settings)))):
            raise InputError(
                f"{self.path} was made with other settings: {'; '.join(changes)}. "
                "Use the same ones to resume, or write elsewhere."
            )

    def resume(self, settings: Record) -> None:
        """Record the settings, and drop a torn last line and the failures, which get another try."""
        self.require(settings)
        merged = {"format_version": FORMAT_VERSION} | self.settings() | settings
        records = self.read()
        write_atomically(self._settings, json.dumps(merged, indent=1) + "\n")
        write_atomically(self.path, _lines(record for record in records if "error" not in record))

    def read(self) -> list[Record]:
        if not self.path.exists():
            return []
        with self._writing:
            lines = self.path.read_bytes().split(b"\n")
        records = []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    records.append((json.loads(line), f"{self.path}, line {number}"))
            except ValueError as error:
                if number < len(lines):
                    raise InputError(
                        f"{self.path}, line {number} is damaged. Delete it to redo it."
                    ) from error
        return [require_version(*pair, FORMAT_VERSION) for pair in records]

    def append(self, records: Iterable[Record]) -> None:
        data = _lines({"format_version": FORMAT_VERSION} | record for record in records).encode()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._writing, self.path.open("a+b") as file:
            if file.tell() and (file.seek(-1, os.SEEK_END), file.read(1))[1] != b"\n":  # A writer was killed.
                file.truncate((file.seek(0), file.read())[1].rfind(b"\n") + 1)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def _lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _changes(old: Record, new: Record, prefix: str = "") -> Iterator[str]:
    for name in (name for name in new if name in old and old[name] != new[name]):
        if isinstance(old[name], dict) and isinstance(new[name], dict):
            yield from _changes(old[name], new[name], f"{prefix}{name}: ")
        else:
            yield f"{prefix}{name} was {old[name]!r:.80} and is now {new[name]!r:.80}"

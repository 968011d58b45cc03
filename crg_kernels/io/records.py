"""Reading people's JSON files, so that every complaint can name the file and the row."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from crg_kernels.errors import InputError

_GAP = re.compile(r"[\s\ufeff]*")  # Joined files may each bring a byte-order mark.


class Row(NamedTuple):
    fields: dict[str, Any]
    where: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def has(self, *names: str) -> bool:
        return any(self.fields.get(name) is not None for name in names)

    def get(self, *names: str, kind: Any = str) -> Any:
        """The first of these fields that the row has."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                if not isinstance(value, kind) or isinstance(value, bool):
                    raise self.error(f"{name!r} is {value!r:.60}, which is not {_KINDS[kind]}.")
                return value
        raise self.error(f"there is no field {' or '.join(map(repr, names))}. It has {list(self.fields)}.")

    def id(self, *names: str) -> str:
        return canonical(self.get(*names, kind=str | int | float))

    def words(self, *names: str) -> list[str]:
        words = self.get(*names, kind=list)
        if not all(isinstance(word, str) and word.strip() for word in words):
            raise self.error(f"{words!r:.60} is not a list of names.")
        return [word.strip() for word in words]


_KINDS = {str: "text", list: "a list", int: "a whole number", str | int | float: "a name or a number"}


def canonical(value: object) -> str:
    """One spelling for an id, so that 7, 7.0, "7" and "007" agree."""
    text = str(value).strip()
    return match[1] if (match := re.fullmatch(r"0*([0-9]+)(\.0+)?", text)) else text


def read_text(path: Path) -> str:
    """With every kind of line end as a newline."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from error


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each with its place."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def read_values(path: Path) -> list[tuple[Any, str]]:
    """The JSON values that follow each other in a file, each with its place."""
    text, values, line, start, end = read_text(path), [], 1, 0, 0
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    while (at := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{path}, line {where}: this is not valid JSON ({cause}).") from error
        values.append((value, f"{path}, line {line}"))
    if not values:
        raise InputError(f"{path} is empty.")
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return result


def read_rows(path: Path) -> list[Row]:
    """The objects of a JSON array or of JSON Lines."""
    return rows_of(read_values(path), path)


def rows_of(values: list[tuple[Any, str]], path: Path) -> list[Row]:
    if len(values) == 1:
        only = values[0][0]
        if isinstance(only, dict) and isinstance(
            only.get("imgToEval"), dict
        ):  # As CHAIR's script reads them.
            only = list(only["imgToEval"].values())
        elif isinstance(only, dict):
            only = only.get("sentences", only)  # As it saves them.
        if isinstance(only, list):
            values = [(value, f"{path}, row {number}") for number, value in enumerate(only, 1)]
    if not values:
        raise InputError(f"{path} has no rows.")
    for value, where in values:
        if not isinstance(value, dict):
            raise InputError(f"{where}: {value!r:.60} is not a JSON object.")
    return [Row(*pair) for pair in values]


class _Placed(Protocol):
    @property
    def where(self) -> str: ...


Placed = TypeVar("Placed", bound=_Placed)


def unique(pairs: Iterable[tuple[str, Placed]]) -> dict[str, Placed]:
    found: dict[str, Placed] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"{value.where}: {key!r} is a duplicate of {found[key].where}.")
        found[key] = value
    return found

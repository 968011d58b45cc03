"""Reading people's JSON files, so that every complaint can name the file and the row."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, StringConstraints, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from crg_kernels.errors import InputError

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Joined files may each bring a byte-order mark.
_adapter = cache(TypeAdapter)


def canonical(value: object) -> str:
    """One spelling for an id, so that 7, 7.0, "7" and "007" agree."""
    text = str(value).strip()
    return match[1] if (match := re.fullmatch(r"0*([0-9]+)(\.0+)?", text)) else text


Id = Annotated[str | int | float, AfterValidator(canonical), Field(description="a name or a number")]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[list[Name], Field(description="a list of names")]


class Row(NamedTuple):
    """A JSON object and its place. A field that is null counts as absent."""

    fields: dict[str, Any]
    where: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def has(self, *names: str) -> bool:
        return any(self.fields.get(name) is not None for name in names)

    def get(self, *names: str, kind: Any = str) -> Any:
        """The first of these fields that the row has, as pydantic reads it into the type `kind`."""
        name = next(filter(self.has, names), None)
        if name is None:
            wanted = " or ".join(map(repr, names))
            raise self.error(f"there is no field {wanted}. It has {list(filter(self.has, self.fields))}.")
        try:
            return _adapter(kind).validate_python(self.fields[name], strict=True)
        except ValidationError as error:
            complaint = error.errors()[0]["msg"].removeprefix("Input should be ")
            expected = FieldInfo.from_annotation(kind).description or complaint
            raise self.error(f"{name!r} is {self.fields[name]!r:.60}, which is not {expected}.") from error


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
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    values = []
    line, start, end = 1, 0, 0
    while opening := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{path}, line {line}: this is not valid JSON ({cause}).") from error
        values.append((value, f"{path}, line {line}"))
    if not values:
        raise InputError(f"{path} is empty.")
    return values


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} is given twice")
    return fields


def read_rows(path: Path) -> list[Row]:
    """The objects of a JSON array or of JSON Lines."""
    return rows_of(read_values(path), path)


def rows_of(values: list[tuple[Any, str]], path: Path) -> list[Row]:
    document = values[0][0] if len(values) == 1 else None
    match document:
        case {"imgToEval": dict(captions)}:  # As CHAIR's script reads them.
            values = _numbered(captions.values(), path)
        case {"sentences": list(rows)} | list(rows):  # The first is how it saves them.
            values = _numbered(rows, path)
    if not values:
        raise InputError(f"{path} has no rows.")
    for value, where in values:
        if not isinstance(value, dict):
            raise InputError(f"{where}: {value!r:.60} is not a JSON object.")
    return [Row(fields, where) for fields, where in values]


def _numbered(rows: Iterable[Any], path: Path) -> list[tuple[Any, str]]:
    return [(row, f"{path}, row {number}") for number, row in enumerate(rows, 1)]


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs as a dictionary. Each value needs a `where`, which names it if its key is a duplicate."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"{value.where}: {key!r} is a duplicate of {found[key].where}.")
        found[key] = value
    return found

"""Text for terminals and reports, in which file names and a model's words stay text."""

import json
import re
from typing import Any

# Controls other than tab and newline, direction overrides, and bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_json_text(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN, so what is undefined becomes null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)

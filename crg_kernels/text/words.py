"""Words and sentences."""

import re
from collections.abc import Container, Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any

FUNCTION_WORDS = frozenset(
    """a about above across after against all along also although am among an and another any are around as at
    be because been before behind being below beneath beside between beyond both but by can could did do does
    down during each either every few for from had has have having he her here hers him his how however i if
    in inside into is it its itself just many may me might more most much must my near neither no nor not of
    off on onto or other our out outside over several shall she should since so some such than that the their
    them then there these they this those though through to too toward towards under until up upon us very was
    we were what when where whether which while who whom whose why will with within without would yes yet you
    your""".split()  # noqa: SIM905
)
WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
SENTENCE = re.compile(r".+?(?:(?<![0-9])[.!?]+[\"'”’)]*\s+|[。！？]\s*|\n\s*|\Z)", re.DOTALL)


def is_new_content_word(word: str, used: Container[str] = ()) -> bool:
    """For a word in lower case, given those that the prompt and the answer have used."""
    return word not in FUNCTION_WORDS and word not in used


def forms(word: str) -> tuple[str, ...]:
    """The word, and what may be its singular or plural."""
    word = re.split("['’]", word.lower())[0]
    return word, f"{word}s", f"{word}es", word.removesuffix("s"), word.removesuffix("es")


def pieces_of(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """Each token's part of the stripped text. A character of several tokens belongs to the last."""
    prefixes = [tokens[:end] for end in range(1, len(tokens) + 1)]
    texts = tokenizer.batch_decode(prefixes, skip_special_tokens=True)
    whole = texts[-1].strip()
    shared = (len(commonprefix([text.lstrip(), whole])) for text in texts)  # noqa: RUF071 (not paths)
    return [whole[start:end] for start, end in pairwise([0, *accumulate(shared, max)])]

"""Controls that need no model: they are made of the greedy answers."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from crg_kernels.evaluation.benchmarks.base import Answer, Item


def biased(
    items: Sequence[Item],
    greedy: Sequence[Answer],
    other: Sequence[Answer],
    says_yes: Callable[[str], bool | None],
) -> list[Answer]:
    """Greedy, with the constant added to log p(Yes) at which it says Yes as often as `other` does."""
    questions = [index for index, item in enumerate(items) if item.question]
    count = sum(says_yes(other[index].text) is True for index in questions)
    answers = list(greedy)
    for rank, index in enumerate(sorted(questions, key=lambda index: -greedy[index].margin)):
        answers[index] = greedy[index]._replace(text="Yes" if rank < count else "No")
    return answers


def shortened(items: Sequence[Item], greedy: Sequence[Answer], other: Sequence[Answer]) -> list[Answer]:
    """Greedy, under the word limit that brings its mean length nearest to that of `other`."""
    captions = [index for index, item in enumerate(items) if not item.question]
    lengths, target = (np.array([len(x[index].text.split()) for index in captions]) for x in (greedy, other))
    limit = min(
        range(lengths.max(initial=0) + 1), key=lambda n: abs(lengths.clip(max=n).sum() - target.sum())
    )
    return [
        answer if item.question else cut(answer, limit) for item, answer in zip(items, greedy, strict=True)
    ]


def cut(answer: Answer, words: int) -> Answer:
    starts = [match.start() for match in re.finditer(r"\S+", answer.text)]
    return answer if len(starts) <= words else answer._replace(text=answer.text[: starts[words]], cut_off=1)

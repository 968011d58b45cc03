"""Which words a sequence has not used yet."""

from torch import Tensor

from crg_kernels.vocabulary import Vocabulary


class Novelty:
    def __init__(self, vocabulary: Vocabulary, prompt: Tensor) -> None:
        self._vocabulary = vocabulary
        self._prompt = [set(map(vocabulary.word, set(row))) for row in prompt.tolist()]
        self._answer: list[list[str]] = [[] for _ in self._prompt]

    def follow(self, step: int, previous: list[int]) -> None:
        """Go to this step, which comes after the tokens `previous`. Dropped drafts are forgotten."""
        for words, token in zip(self._answer, previous, strict=False):
            words[step - 1 :] = [self._vocabulary.word(token)]

    def is_new(self, row: int, token: int) -> bool:
        """Whether the token opens a content word that neither the prompt nor the answer holds."""
        word = self._vocabulary.word(token)
        return self._vocabulary.opens_content(token) and not (
            word in self._prompt[row] or word in self._answer[row]
        )

"""Route contrast in the decoding loop: where it acts, and what it needs to know of the text so far."""

from torch import Tensor

from crg_kernels.config import CRGConfig
from crg_kernels.gating import contrasted
from crg_kernels.models.vocabulary import Vocabulary

_HORIZON = 128  # Later on, few new words are grounded, and demoting them drives the model into loops.


class Contrast:
    def __init__(self, config: CRGConfig, vocabulary: Vocabulary, prompt: Tensor) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._prompt = [set(map(vocabulary.word, set(row))) for row in prompt.tolist()]
        self._answer: list[list[str]] = [[] for _ in self._prompt]

    def follow(self, step: int, previous: list[int]) -> None:
        """Go to this step, which comes after the tokens `previous`. Dropped drafts are forgotten."""
        for words, token in zip(self._answer, previous, strict=False):
            words[step - 1 :] = [self._vocabulary.word(token)]

    def triggers(self, row: int, token: int) -> bool:
        """Whether the token opens a content word that the prompt and the answer lack, early enough."""
        if len(self._answer[row]) >= _HORIZON:
            return False
        word = self._vocabulary.word(token)
        return self._vocabulary.opens_content(token) and not (
            word in self._prompt[row] or word in self._answer[row]
        )

    def apply(self, ids: Tensor, logits: Tensor, blind: Tensor) -> Tensor:
        """One sequence's logits after its tokens `ids`."""
        again = (ids[:-1] == ids[-1]).to(logits)
        followers = ids[1:].to(logits.device).clamp(max=len(logits))  # A placeholder may have no logit.
        repeats = logits.new_zeros(len(logits) + 1).scatter_reduce_(0, followers, again, "amax")[:-1]
        content = self._vocabulary.content_mask(len(logits), logits.device)
        return contrasted(logits, blind, content, repeats, self._config)

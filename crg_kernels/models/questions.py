"""How a model is asked whether a thing is in the image: in a further turn, after an answer of one word."""

from os.path import commonprefix
from typing import Any

from torch import Tensor

from crg_kernels.inputs.template import Template

_ANSWER = "OK."  # It stands in for the model's own, which would talk the model into agreeing.
_QUESTION = "Answer yes or no. Is there {}?"
_LEAST_MASS = 0.5  # A model that gives Yes and No less than this together has not answered.


class Questions:
    """A question's tokens follow the prompt. All start with `lead`."""

    def __init__(self, processor: Any) -> None:
        self._tokenizer, template = getattr(processor, "tokenizer", processor), Template(processor)
        self._opening = template.before_answer()
        self._before, self._after = template.around_next_question()
        self._start = len(_shared_start(self._encode(self._opening), self._encode(self._opening + _ANSWER)))
        self.lead = _shared_start(self._chat("a dog", "Yes"), self._chat("the cat", "Yes"))
        asked = len(self.lead) + len(self.rest("a dog"))
        self._yes, self._no = (
            sorted(
                {token for x in (word, word.lower()) for token in self._chat("a dog", x)[asked : asked + 1]}
            )
            for word in ("Yes", "No")
        )

    def rest(self, thing: str) -> list[int]:
        """What follows the lead, for a thing with its article."""
        asked = _shared_start(self._chat(thing, "Yes"), self._chat(thing, "No"))
        return asked[len(self.lead) :]

    def margins(self, logits: Tensor) -> list[float | None]:
        """log p(Yes) - log p(No) from the logits [question, V], or None where the model answers otherwise."""
        log_p = logits.log_softmax(-1)
        yes, no = (log_p[:, tokens].logsumexp(-1) for tokens in (self._yes, self._no))
        pairs = zip((yes - no).tolist(), yes.logaddexp(no).exp().tolist(), strict=True)
        return [margin if mass >= _LEAST_MASS else None for margin, mass in pairs]

    def _chat(self, thing: str, reply: str) -> list[int]:
        """The tokens after the prompt."""
        parts = (self._opening, _ANSWER, self._before, _QUESTION.format(thing), self._after, reply)
        return self._encode("".join(parts))[self._start :]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _shared_start(first: list[int], second: list[int]) -> list[int]:
    return list(commonprefix([first, second]))  # noqa: RUF071 (not paths)

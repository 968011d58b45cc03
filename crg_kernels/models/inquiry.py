"""Asks a model whether things are in the image of one of its prompts."""

import warnings
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from crg_kernels import meter
from crg_kernels.errors import CRGWarning
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.text.things import Thing, first_claims

# log p(Yes) - log p(No), by a thing's text. None where the model answered neither.
Margins = dict[str, float | None]
Aside = Callable[[Sequence[int], Sequence[Sequence[int]]], Tensor]  # A decoder's, for one seat.
_PROBABILITY_WEIGHT, _LOWEST_LOG_PROBABILITY = 3.0, -4.0


def belief(margin: float, log_probability: float) -> float:
    """In a thing, from what the model says when asked, and from how readily it named the thing."""
    return margin + _PROBABILITY_WEIGHT * max(log_probability, _LOWEST_LOG_PROBABILITY)


class Inquiry:
    """It asks no question twice."""

    def __init__(self, vocabulary: Vocabulary, aside: Aside) -> None:
        self._vocabulary, self._aside = vocabulary, aside
        self._margins: Margins = {}

    def margin(self, thing: Thing) -> float | None:
        return self.about([thing])[thing.text]

    def about(self, things: Iterable[Thing]) -> Margins:
        by_text = {thing.text: thing for thing in things}
        if new := [thing for text, thing in by_text.items() if text not in self._margins]:
            questions = self._vocabulary.questions()
            with meter.phase("questions"):
                logits = self._aside(questions.lead, [questions.rest(thing.with_article) for thing in new])
                margins = questions.margins(logits)
            meter.count(questions=len(new), whole_sweeps=len(new))
            self._margins |= zip((thing.text for thing in new), margins, strict=True)
            if None in margins:
                warnings.warn(
                    "Asked whether a thing is in the image, the model answered neither Yes nor No, so the "
                    "thing stays unchecked. Pass the model's own processor, with its chat template.",
                    CRGWarning,
                    stacklevel=2,
                )
        return {text: self._margins[text] for text in by_text}

    def about_answer(self, prompt: Sequence[int], answer: Sequence[int]) -> Margins:
        """For each thing that the answer is the first to name."""
        asked, answered = map(self._vocabulary.text_of, (prompt, answer))
        return self.about(first_claims(asked, answered))

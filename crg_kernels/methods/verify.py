"""Verify: the model is asked about each thing that it names on weak evidence, and a No takes it back."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, dropwhile

from torch import Tensor

from crg_kernels.methods.base import Position
from crg_kernels.methods.blind import BlindForward
from crg_kernels.methods.review import Accept, TakeBack, TokenScores, Unreviewed
from crg_kernels.methods.settings import Number
from crg_kernels.models.inquiry import belief
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.text.things import Thing, find_things
from crg_kernels.text.words import FUNCTION_WORDS, SENTENCE, WORD, is_new_content_word, pieces_of

# Evidence is in nats: how far a token's log-probability falls with the visual routes off.
_SEEN = math.log(2)  # A word with more evidence comes from the image,
_SEEN_WORDS = 2  # and an answer with so many of them is about it.
_SURE = 1.5  # A thing with more evidence is not asked about.
_EVIDENCE_WEIGHT = 3.0
_LONGEST_SENTENCE = 64  # In tokens. A longer one is reviewed in parts.
_MOST_TRIES = 5  # For one sentence, which then stands.
_LIST_LINK = re.compile(r"(,| and| or|, and|, or)( an?| some| the)? $")
_LINKS = (",", " and", " or")


class Verify(BlindForward):
    """It changes no logit. Up to the first thing that it takes back, the answer is the stock model's."""

    name = "verify"
    margin = reach = 0.0

    bar: Number = -3.0  # A thing is taken back if the belief in it and its weighted evidence add up to less.

    def prepare(self, vocabulary: Vocabulary) -> None:
        super().prepare(vocabulary)
        vocabulary.questions()

    def acts(self, position: Position) -> bool:
        vocabulary, token = position.vocabulary, position.proposal
        return vocabulary.opens_word(token) and is_new_content_word(vocabulary.word(token), position.state)

    def combine(self, position: Position, gated_logits: Tensor) -> Tensor:
        return position.logits

    def reviewer(self, prompt: tuple[int, ...], vocabulary: Vocabulary) -> "_Checker":
        return _Checker(prompt, vocabulary, self.bar)


class _Sentence:
    """The first of the unreviewed tokens, with their text."""

    def __init__(self, unreviewed: Unreviewed, count: int, pieces: Sequence[str]) -> None:
        self.start, self.tokens = unreviewed.start, unreviewed.tokens[:count]
        self.text = "".join(pieces[:count])
        self.scores = [x or TokenScores(log_probability=0, evidence=0) for x in unreviewed.scores()[:count]]
        self._ends = list(accumulate(map(len, pieces)))

    def token_at(self, character: int) -> int:
        return bisect_right(self._ends, character)


class _Checker:
    """Reviews one answer, a sentence at a time."""

    def __init__(self, prompt: tuple[int, ...], vocabulary: Vocabulary, bar: float) -> None:
        self._vocabulary, self._bar = vocabulary, bar
        self._named = {thing.noun for thing in find_things(vocabulary.text_of(prompt))}
        self._seen_words = 0  # In the accepted sentences.
        self._tries = 0  # At the present one.

    def review(self, unreviewed: Unreviewed) -> Accept | TakeBack | None:
        if (sentence := self._first_sentence(unreviewed)) is None:
            return None
        seen_words = self._seen_words + sum(x.evidence > _SEEN for x in sentence.scores)
        things = [x for x in find_things(sentence.text) if x.is_claimed and x.noun not in self._named]
        if seen_words >= _SEEN_WORDS and self._tries < _MOST_TRIES:
            for thing in things:
                if self._is_doubted(thing, sentence, unreviewed):
                    self._tries += 1
                    return self._without(thing, sentence)
        self._named.update(thing.noun for thing in things)
        self._seen_words, self._tries = seen_words, 0
        return Accept(len(sentence.tokens))

    def _first_sentence(self, unreviewed: Unreviewed) -> _Sentence | None:
        tokens = unreviewed.tokens[:_LONGEST_SENTENCE]
        text = self._vocabulary.text_of(tokens)
        end = match.end() if (match := SENTENCE.match(text)) else 0
        if end == len(text) and len(tokens) < _LONGEST_SENTENCE and not unreviewed.is_finished:
            return None
        pieces = pieces_of(self._vocabulary.load(), tokens)
        count = len(tokens) if end == len(text) else bisect_right(list(accumulate(map(len, pieces))), end)
        return _Sentence(unreviewed, max(count, 1), pieces)

    def _is_doubted(self, thing: Thing, sentence: _Sentence, unreviewed: Unreviewed) -> bool:
        log_probability, evidence = sentence.scores[sentence.token_at(thing.start)]
        if evidence >= _SURE or (margin := unreviewed.inquiry.margin(thing)) is None:
            return False
        return belief(margin, log_probability) + _EVIDENCE_WEIGHT * max(evidence, 0) < self._bar

    def _without(self, thing: Thing, sentence: _Sentence) -> TakeBack:
        """A list is closed before the thing. Otherwise another word is tried, and then another clause."""
        place, links = thing.start, frozenset[int]()
        if link := _LIST_LINK.search(sentence.text, 0, thing.start):
            place, links = link.start(), self._vocabulary.single_tokens(_LINKS)
        elif self._tries % 2 == 0:
            place = _lead_in(sentence.text, thing.start)
        index = sentence.token_at(place)
        return TakeBack(
            step=sentence.start + index,
            banned=links | {sentence.tokens[index]},
            banned_onward=self._vocabulary.single_tokens((f" {thing.text}",)),
            reason=thing.text,
            end=sentence.start + sentence.token_at(thing.end - 1) + 1,
        )


def _lead_in(text: str, place: int) -> int:
    """The start of the word that led to the phrase at this place, as "holding" in "is holding a red bat"."""
    words = list(WORD.finditer(text, 0, place))
    before_phrase = dropwhile(lambda word: word[0].lower() not in FUNCTION_WORDS, reversed(words))
    content = (word for word in before_phrase if word[0].lower() not in FUNCTION_WORDS)
    return next((word.start() for word in (*content, *words[:1])), place)

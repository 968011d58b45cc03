"""Guessed continuations, which fill a sweep's spare rows. One that holds saves a sweep."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from crg_kernels.decoding.ngrams import CONTEXT, NgramCounts, chances
from crg_kernels.decoding.rule import Context
from crg_kernels.decoding.sequence import Sequence
from crg_kernels.runtime.interface import Probe


class Start(NamedTuple):
    """A sequence whose next probe is in the sweep, and the chance that the probe will be needed."""

    sequence: Sequence
    chance: float
    room: int  # The most positions that it may draft from the sweep.


class Guesser(NamedTuple):
    answer_counts: NgramCounts
    vocabulary_size: int  # Counts may hold image placeholders, or another model's tokens.
    least_chance: float  # Of holding, for a guess to be worth its row.

    def probes(self, starts: list[Start], rows: int) -> list[Probe]:
        """The likeliest guesses, `rows` at most."""
        if rows <= 0:
            return []
        guesses = [guess for start in starts for guess in self._after(start, rows)]
        guesses.sort(key=lambda guess: -guess[0])  # None is likelier than the one that it follows.
        return [probe for _, probe in guesses[:rows]]

    def _after(self, start: Start, rows: int) -> Iterator[tuple[float, Probe]]:
        """The likeliest token at each position is seen by those after it. The others lead nowhere."""
        sequence, chance, room = start
        probe = sequence.next_probe()
        _, prompt, answer, _ = sequence.context
        context = prompt[-CONTEXT:] + answer[-CONTEXT:]
        for ahead in range(1, min(rows + 1, room, sequence.call.limit - len(answer))):
            following = chances([self.answer_counts, sequence.prompt_counts], context)
            likely = [
                (chance * share, token)
                for token, share in following.items()
                if chance * share >= self.least_chance and self._can_go_on_from(token, sequence)
            ]
            if not likely:
                return
            for rank, (token_chance, token) in enumerate(likely):
                yield token_chance, Probe(probe.seat, probe.position + ahead, token, is_seen=rank == 0)
            chance, token = likely[0]
            context += (token,)

    def _can_go_on_from(self, token: int, sequence: Sequence) -> bool:
        return 0 <= token < self.vocabulary_size and token not in sequence.call.eos


def row_contexts(sequence: Sequence, probes: list[Probe]) -> Iterator[tuple[int, Context]]:
    """The sequence's rows in a sweep, which start at its next position, and what comes before each draft."""
    first, context = sequence.next_probe(), sequence.context
    own = {row: probe for row, probe in enumerate(probes) if probe.seat == sequence.seat}
    seen = [probe.token for probe in own.values() if probe.is_seen]
    for row, probe in own.items():
        tokens: list[Any] = [*seen[: probe.position - first.position], probe.token]
        # Before the first token of an answer, the first of these is the prompt's last.
        answer = (*context.answer[:-1], *tokens) if context.answer else tuple(tokens[1:])
        yield row, sequence.context_after(answer)

"""The decoding loop.

The cache holds ungated entries, so gating a position changes nothing but the token emitted there.
The loop therefore probes ahead while it is confident, checks all those drafts with one backward
and one gated forward, and keeps them up to the first that gating changed.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels import gating, meter
from crg_kernels.config import CRGConfig
from crg_kernels.decoders.interface import Decoder
from crg_kernels.errors import CRGWarning, NumericalError
from crg_kernels.generation.lookahead import MARGIN, Lookahead
from crg_kernels.generation.rule import Rule
from crg_kernels.generation.transcript import Transcript, extended
from crg_kernels.vocabulary import Vocabulary


class Draft(NamedTuple):
    """A probed position. The lists have an entry for each sequence."""

    step: int
    ids: Tensor  # Everything before the position,
    previous: list[int]  # and its last tokens if they are themselves a draft's.
    logits: Tensor
    proposal: Tensor
    tokens: list[int]  # The proposal, on the host.
    gated: list[bool]
    best: list[list[int]]  # The likeliest tokens,
    gaps: list[list[float]]  # and how far those after the first trail it.


class Loop:
    """One call of `generate`. `sighted` says which sequences have a visual key."""

    def __init__(
        self,
        decoder: Decoder,
        transcript: Transcript,
        rule: Rule,
        config: CRGConfig,
        vocabulary: Vocabulary,
        lookahead: Lookahead,
        sighted: list[bool],
    ) -> None:
        self._decoder, self._transcript, self._rule, self._config = decoder, transcript, rule, config
        self._vocabulary, self._lookahead, self._sighted = vocabulary, lookahead, sighted

    def run(self) -> None:
        logits: Tensor | None = self._probe(None)
        while logits is not None:
            drafts = [self._draft(self._transcript.steps, self._transcript.ids, [], logits)]
            while self._worth_extending(drafts):
                last = drafts[-1]
                tokens = self._transcript.padded(last.tokens)
                ids = extended(last.ids, tokens)
                drafts.append(self._draft(last.step + 1, ids, tokens, self._probe(ids[:, -1])))
            logits = self._check(drafts)
        self._decoder.finish()

    def _probe(self, token: Tensor | None) -> Tensor:
        meter.count(whole_sweeps=1)
        with meter.phase("probe"):
            return self._decoder.probe(token)

    def _draft(self, step: int, ids: Tensor, previous: list[int], logits: Tensor) -> Draft:
        scores = self._rule.propose(step, ids, logits)
        top, proposal = scores.max(-1, keepdim=True)
        columns = [proposal, top]
        count = max(self._lookahead.carry, 2) if self._lookahead != Lookahead() else 0
        if count:
            values, best = scores.topk(count)
            columns += [best, top - values[:, 1:]]
        rows = torch.cat(columns, 1).tolist()  # The sweep's one read. fp32 holds any token id exactly.
        if any(row[1] != row[1] and not done for row, done in zip(rows, self._transcript.idle, strict=True)):
            raise _non_finite("logits", step)
        tokens = [int(row[0]) for row in rows]
        gated = [
            self._config.gates_heads and sighted and not done and self._vocabulary.triggers(step, token)
            for sighted, done, token in zip(self._sighted, self._transcript.idle, tokens, strict=True)
        ]
        best_tokens = [[int(token) for token in row[2 : 2 + count]] for row in rows]
        gaps = [row[2 + count :] if gate else [torch.inf] for row, gate in zip(rows, gated, strict=True)]
        return Draft(step, ids, previous, logits, proposal[:, 0], tokens, gated, best_tokens, gaps)

    def _worth_extending(self, drafts: list[Draft]) -> bool:
        last = drafts[-1]
        return (
            len(drafts) < self._lookahead.depth
            and last.step > 0  # The first token is not kept waiting.
            and (any(drafts[0].gated) or self._transcript.keeps_routes)
            and all(gaps[0] > MARGIN for gaps in last.gaps)
            and not self._may_end(last)
        )

    def _may_end(self, draft: Draft) -> bool:
        transcript = self._transcript
        running = (token for token, done in zip(draft.tokens, transcript.done, strict=True) if not done)
        return draft.step + 1 >= transcript.limit or not transcript.eos.isdisjoint(running)

    def _check(self, drafts: list[Draft]) -> Tensor | None:
        """Gate the drafts and emit what holds. Returns the next position's ungated logits, if any."""
        transcript, last = self._transcript, drafts[-1]
        logits = [draft.logits for draft in drafts]
        regates = any(any(draft.gated) for draft in drafts)
        count = self._lookahead.candidates(last.gaps) if regates and last.step + 1 < transcript.limit else 0
        candidates = [transcript.padded([best[i] for best in last.best]) for i in range(count)]
        on_device = last.proposal.new_tensor(candidates)  # Now, while the copy has nothing to wait for.
        effects = gates = None
        if regates or transcript.keeps_routes:
            effects = self._effects(drafts)
            gates = self._gates(drafts, effects)
        if regates and gates is not None:
            meter.count(whole_sweeps=bool(candidates), upper_sweeps=not candidates)
            with meter.phase("gated forward"):
                gated_logits, carried = self._decoder.regate(
                    torch.stack([torch.ones_like(gates), gates], -1), on_device
                )
            logits = list(gated_logits)

        kept = 0
        for draft, (tokens, scores) in zip(drafts, self._choices(drafts, logits, effects), strict=True):
            expected = transcript.padded(draft.tokens)
            if transcript.keeps_routes and effects is not None and gates is not None:
                transcript.add_routes(effects[kept], gates[kept], draft.tokens)
            tokens = transcript.add(tokens, logits[kept], scores)
            self._rule.forget(draft.step)
            meter.count(positions=1, changed=sum(a != b for a, b in zip(tokens, expected, strict=True)))
            kept += 1
            if transcript.finished or (kept < len(drafts) and tokens != drafts[kept].previous):
                break

        rivals = list(zip(*candidates, strict=True))
        if (
            not transcript.finished
            and kept == len(drafts)
            and rivals
            and all(map(tuple.__contains__, rivals, tokens))
        ):
            slots = list(map(tuple.index, rivals, tokens))
            self._decoder.accept(kept, slots)
            return torch.stack([carried[slot, row] for row, slot in enumerate(slots)])
        self._decoder.accept(kept)
        return None if transcript.finished else self._probe(transcript.ids[:, -1])

    def _effects(self, drafts: list[Draft]) -> Tensor:
        """(Δvis, Δtxt) as [draft, B, layer, head, 2]."""
        meter.count(upper_sweeps=1)
        with meter.phase("gradient"):
            # One draft at a time: how torch rounds a sum depends on the rows beside it.
            direction, factor = map(torch.stack, zip(*map(self._objective_gradient, drafts), strict=True))
            return self._decoder.effects(direction) * factor[..., None, None]

    def _objective_gradient(self, draft: Draft) -> tuple[Tensor, Tensor]:
        if draft.step == 0 and self._vocabulary.yes_no:
            _warn_unless_answering(draft.logits, self._vocabulary.yes_no)
            return gating.answer_gradient(draft.logits, *self._vocabulary.yes_no)
        return gating.token_gradient(draft.logits, draft.proposal)

    def _gates(self, drafts: list[Draft], effects: Tensor) -> Tensor:
        with meter.phase("gates"):
            gates = gating.text_gates(effects, self._config)
            for index, draft in enumerate(drafts):
                for row in (row for row, gated in enumerate(draft.gated) if not gated):
                    gates[index, row].fill_(1)
            return gates

    def _choices(
        self, drafts: list[Draft], logits: list[Tensor], effects: Tensor | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Each draft's emitted tokens and processed scores, assuming that the drafts before it hold."""
        # A stateless rule decides all positions in one read. Any other must not see a position in vain.
        size = len(drafts) if self._rule.stateless else 1
        for start in range(0, len(drafts), size):
            group = slice(start, start + size)
            pairs = [
                self._rule.emit(d.step, d.ids, x) for d, x in zip(drafts[group], logits[group], strict=True)
            ]
            top, chosen = torch.stack([deciding for _, deciding in pairs]).max(-1)
            broken = top.isnan()
            if effects is not None:
                broken |= ~effects[group].flatten(2).isfinite().all(-1)
            read = chosen.masked_fill(broken, -1).tolist()
            for draft, tokens, (scores, _) in zip(drafts[group], read, pairs, strict=True):
                if any(
                    token < 0 and not done for token, done in zip(tokens, self._transcript.idle, strict=True)
                ):
                    raise _non_finite("route effects or gated logits", draft.step)
                yield [max(token, 0) for token in tokens], scores


def _non_finite(what: str, step: int) -> NumericalError:
    return NumericalError(
        f"The model gave non-finite {what} at new token {step}. Check the image and the weights for NaN; "
        "if the model is in float16, load it in bfloat16 or float32."
    )


def _warn_unless_answering(logits: Tensor, yes_no: tuple[int, int]) -> None:
    mass = float(logits.softmax(-1)[:, list(yes_no)].sum(-1).min())
    if mass < 0.05:
        warnings.warn(
            f"objective='yes_no', but Yes and No (ids {yes_no}) hold only {mass:.1%} of the first token's "
            "probability. Is the prompt a yes/no question in the model's chat template?",
            CRGWarning,
            stacklevel=2,
        )

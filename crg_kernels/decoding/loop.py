"""The decoding loop.

The cache holds ungated entries, so gating a position changes nothing but the token emitted there.
The loop therefore probes ahead while it is confident, checks all those drafts with one backward
and one gated forward, and keeps them up to the first that gating changed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels import gating, meter
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.contrast import Contrast
from crg_kernels.decoding.layers import Layers
from crg_kernels.decoding.lookahead import Lookahead
from crg_kernels.decoding.measure import measure
from crg_kernels.decoding.rule import Rule
from crg_kernels.decoding.transcript import Transcript, extended
from crg_kernels.decoding.variant import Variant
from crg_kernels.errors import NumericalError
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime.interface import Decoder


class Draft(NamedTuple):
    """A probed position. The lists have an entry for each sequence."""

    step: int
    ids: Tensor  # Everything before the position,
    previous: list[int]  # and its last tokens, unless they are the prompt's.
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
        layers: Layers,
        variant: Variant,
    ) -> None:
        self._layers, self._variant = layers, variant
        self._contrast = Contrast(config, vocabulary, transcript.ids) if config.contrast else None
        self._decoder, self._transcript, self._rule, self._config = decoder, transcript, rule, config
        self._vocabulary, self._lookahead, self._sighted = vocabulary, lookahead, sighted

    def run(self) -> None:
        logits: Tensor | None = self._probe(None)
        while logits is not None:
            drafts = [
                self._draft(self._transcript.steps, self._transcript.ids, self._transcript.latest, logits)
            ]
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
        count = max(self._lookahead.carry, 2) if self._lookahead.depth > 1 or self._lookahead.carry else 0
        if count:
            values, best = scores.topk(count)
            columns += [best, top - values[:, 1:]]
        if self._contrast:  # Route contrast goes by the model's own logits, whatever the rule makes of them.
            values, best = logits.topk(2)
            columns += [best[:, :1], gating.plausible(values)[:, 1:]]
        rows = torch.cat(columns, 1).tolist()  # The sweep's one read. fp32 holds any token id exactly.
        if any(row[1] != row[1] and not done for row, done in zip(rows, self._transcript.idle, strict=True)):
            raise _non_finite("logits", step)
        tokens = [int(row[0]) for row in rows]
        if self._contrast:
            self._contrast.follow(step, previous)
            wanted = [
                bool(row[-1]) and self._contrast.triggers(index, int(row[-2]))
                for index, row in enumerate(rows)
            ]
        else:
            wanted = [self._config.gates_heads and self._vocabulary.triggers(step, token) for token in tokens]
        gated = [
            a and b and not done
            for a, b, done in zip(wanted, self._sighted, self._transcript.idle, strict=True)
        ]
        best_tokens = [[int(token) for token in row[2 : 2 + count]] for row in rows]
        gaps = [
            row[2 + count : 1 + 2 * count] if gate else [torch.inf]
            for row, gate in zip(rows, gated, strict=True)
        ]
        return Draft(step, ids, previous, logits, proposal[:, 0], tokens, gated, best_tokens, gaps)

    def _worth_extending(self, drafts: list[Draft]) -> bool:
        last = drafts[-1]
        return (
            len(drafts) < self._lookahead.depth
            and last.step > 0  # The first token is not kept waiting.
            and (any(drafts[0].gated) or self._transcript.keeps_routes)
            and all(gaps[0] > self._lookahead.margin for gaps in last.gaps)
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
        effects = directions = None
        if transcript.keeps_routes or (regates and not self._contrast and not self._variant.gates):
            yes_no = None if drafts[0].step else self._vocabulary.yes_no
            directions, factor = measure(self._decoder, logits, [draft.proposal for draft in drafts], yes_no)
            effects = (directions * factor)[:, :, self._layers.gated]
        gates = self._gates(drafts, effects) if regates else None
        if gates is not None:
            meter.count(whole_sweeps=bool(candidates), upper_sweeps=not candidates)
            with meter.phase("gated forward"):
                gated_logits, carried = self._decoder.regate(gates, on_device)
            logits = list(map(self._gated_logits, drafts, gated_logits))

        kept = 0
        for draft, (tokens, scores) in zip(drafts, self._choices(drafts, logits, effects), strict=True):
            expected = transcript.padded(draft.tokens)
            tokens = transcript.add(tokens, draft.tokens, draft.gated, logits[kept], scores)
            self._rule.forget(draft.step)
            meter.count(positions=1, changed=sum(a != b for a, b in zip(tokens, expected, strict=True)))
            kept += 1
            if transcript.finished or (kept < len(drafts) and tokens != drafts[kept].previous):
                break
        if transcript.keeps_routes and effects is not None and directions is not None:
            if tokens != expected or yes_no:  # Grounding is that of the tokens that were emitted.
                emitted = [*transcript.ids[:, -kept:].T, *(draft.proposal for draft in drafts[kept:])]
                directions, _ = measure(self._decoder, [draft.logits for draft in drafts], emitted)
            text_gates = (
                torch.ones_like(effects[..., 1]) if gates is None else gates[:, :, self._layers.gated, :, 1]
            )
            shares = gating.visual_shares(directions[:kept, :, self._layers.scored])
            transcript.add_routes(effects[:kept], text_gates[:kept], shares)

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

    def _gates(self, drafts: list[Draft], effects: Tensor | None) -> Tensor:
        """(g_vis, g_txt) as [draft, B, layer, head, 2]."""
        with meter.phase("gates"):
            shape = (len(drafts), len(self._sighted), len(self._layers.measured), self._layers.heads, 2)
            gates = drafts[0].logits.new_ones(shape)
            visual, text = gates[:, :, self._layers.gated].unbind(-1)
            if self._contrast:
                visual.zero_()
            elif self._variant.gates:
                text.copy_(torch.stack([self._variant.gates(draft.step) for draft in drafts]))
            elif effects is not None:
                text.copy_(gating.text_gates(effects, self._config))
            for index, draft in enumerate(drafts):
                for row in (row for row, gated in enumerate(draft.gated) if not gated):
                    gates[index, row].fill_(1)
            return gates

    def _gated_logits(self, draft: Draft, regated: Tensor) -> Tensor:
        if not self._contrast:
            return regated
        rows = zip(draft.gated, draft.ids, draft.logits, regated, strict=True)
        return torch.stack([self._contrast.apply(ids, x, y) if gated else x for gated, ids, x, y in rows])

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

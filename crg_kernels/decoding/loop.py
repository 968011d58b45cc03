"""The decoding loop, which is the same for every method.

The cache holds ungated entries, so acting at a position changes nothing but the token emitted there.
The loop therefore drafts ahead while it is confident, checks all pending drafts with one backward pass
and one gated forward, and keeps each sequence's up to the first whose token changed.
Rows to spare in a sweep go to guessed continuations.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels import meter, ops
from crg_kernels.decoding import reviews
from crg_kernels.decoding.call import Call
from crg_kernels.decoding.choices import Proposal, Readout, choose, propose
from crg_kernels.decoding.effects import Measured, measure
from crg_kernels.decoding.guesses import Guesser, Start, row_contexts
from crg_kernels.decoding.ngrams import CONTEXT, NgramCounts
from crg_kernels.decoding.plan import Plan
from crg_kernels.decoding.sequence import Draft, Sequence, Step, StepRoutes
from crg_kernels.errors import InputError, non_finite
from crg_kernels.models.prompt import Prompt
from crg_kernels.ops.indices import row_index
from crg_kernels.ops.replays import replayed
from crg_kernels.runtime.engine import open_decoder
from crg_kernels.runtime.interface import Decoder, Probe


class _Probed(NamedTuple):
    probes: list[Probe]
    logits: Tensor
    proposals: Callable[[], list[Proposal]]


class Loop:
    """`second_decoder` runs the method's second prompt, if it has one. Emitted tokens go into `counts`."""

    def __init__(
        self, plan: Plan, decoder: Decoder, second_decoder: Decoder | None, counts: NgramCounts
    ) -> None:
        self.plan, self._method, self._lookahead = plan, plan.method, plan.lookahead
        self.decoder, self.second_decoder = decoder, second_decoder
        self._counts, self._readout = counts, Readout()
        self._guesser = Guesser(counts, plan.anatomy.decoder.config.vocab_size, plan.lookahead.least_chance)
        self.sequences: list[Sequence] = []
        self._pending: list[Draft] = []  # In the order of the decoder's pending rows.

    def add(self, rows: list[tuple[Call, int]], prompt: Prompt, second: Prompt | None) -> list[Sequence]:
        """Start a sequence for each row of the prompt, given its call and its row in that."""
        first_seat = self.free_seats()[0]
        self.decoder.load(prompt, first_seat)
        if self.second_decoder and second:
            self.second_decoder.load(second, first_seat)
        histories = prompt.histories()
        has_image = (prompt.kinds == ops.VISUAL).any(1).tolist()
        for index, (call, row) in enumerate(rows):
            tokens, seat = histories[index], first_seat + index
            state = self._method.start(tokens, self.plan.vocabulary)
            self.sequences.append(Sequence(call, row, seat, tokens, prompt.length, has_image[index], state))
            reviews.prepare(self.sequences[-1], self.plan, self.decoder)
        return self.sequences[-len(rows) :]

    def fork(self, sequence: Sequence) -> Sequence:
        """A copy in a free seat, which goes on by itself from the tokens emitted so far."""
        fork = sequence.copy_to(self.free_seats()[0])
        for decoder in filter(None, (self.decoder, self.second_decoder)):
            decoder.copy_seat(sequence.seat, fork.seat)
        self.sequences.append(fork)
        return fork

    def retire(self, sequence: Sequence) -> None:
        """Free its seat, unless it must stay for its padding."""
        sequence.stop(len(sequence.steps))
        if self.plan.padding is None:
            self.sequences.remove(sequence)

    def free_seats(self) -> list[int]:
        return sorted(set(range(self.plan.seats)) - {sequence.seat for sequence in self.sequences})

    def running(self) -> list[Sequence]:
        if self.plan.padding is None:
            return [sequence for sequence in self.sequences if sequence.end is None]
        longest = max((len(x.steps) + 1 if x.end is None else x.end for x in self.sequences), default=0)
        return [x for x in self.sequences if x.end is None or len(x.steps) < longest]

    def advance(self, on_tokens: Callable[[], object]) -> None:
        """Draft a position for each sequence that is ready, or check the drafts so far.

        `on_tokens` is called whenever some have been emitted, and may stop sequences or cut them back.
        """
        self._on_tokens = on_tokens
        self._draft_or_check()
        # Only now, as a question's sweep would overwrite rows that are still to be kept.
        if self.plan.reviews:
            reviews.review(self.sequences, self.plan.lockstep)
            on_tokens()

    def _draft_or_check(self) -> None:
        running = self.running()
        ready = [sequence for sequence in running if self._lookahead.can_probe(sequence)]
        waiting = len(running) - len(ready)
        is_full = len(self._pending) + len(ready) > self.plan.spec.pending
        if is_full or self._lookahead.should_check(waiting, len(running), self.plan.spec.effects):
            self._check(running)
            return
        probes = [sequence.next_probe() for sequence in ready]
        probes += self._guesses(probes, is_check=False)
        meter.count(whole_sweeps=1)
        with meter.phase("probe"):
            logits = self.decoder.sweep(probes)
        self._draft_along(self._probed(probes, logits))

    # Drafting.

    def _guesses(self, probes: list[Probe], is_check: bool) -> list[Probe]:
        """What fills a sweep of these probes. That of a check holds the pending rows, and settles them."""
        lookahead, seen = self._lookahead, {probe.seat for probe in probes if probe.is_seen}
        gated_rows = sum(draft.acts for draft in self._pending) if is_check else 0
        spare_rows = min(self.plan.spec.probes, lookahead.free_rows - gated_rows) - len(probes)
        starts = [
            Start(x, lookahead.chance_to_hold(x), lookahead.depth - (0 if is_check else len(x.drafts)))
            for x in self.sequences
            if x.seat in seen and x.end is None
        ]
        return self._guesser.probes(starts, spare_rows if self.decoder.takes_guesses else 0)

    def _probed(self, probes: list[Probe], logits: Tensor) -> _Probed:
        """Right after their sweep."""
        if not probes:
            return _Probed(probes, logits, list)
        by_row = {
            row: (x.call.rule, context) for x in self.sequences for row, context in row_contexts(x, probes)
        }
        rules, contexts = zip(*(by_row[row] for row in range(len(probes))), strict=True)
        return _Probed(probes, logits, propose(rules, contexts, logits, self._readout))

    def _draft_along(self, probed: _Probed) -> None:
        """Draft from the latest sweep, for as long as it has a sequence's next probe."""
        probes, proposals, sequences = probed.probes, probed.proposals(), self.running()
        rows = {probe._replace(is_seen=True): row for row, probe in enumerate(probes)}
        # A draft from a row that is already there costs nothing, unless it takes a second prompt's sweep.
        may_go_on = self._lookahead.can_probe if self.second_decoder else self._lookahead.can_draft
        while by_row := {rows.pop(probe): x for x in sequences if (probe := x.next_probe()) in rows}:
            self._draft(by_row, [proposals[row] for row in by_row], [probed.logits[row] for row in by_row])
            seen = [sequence for row, sequence in by_row.items() if probes[row].is_seen]
            sequences = [x for x in self.running() if x in seen and may_go_on(x)]
            # The drafts of a sequence that was cut back keep their rows until the next check.
            del sequences[self.plan.spec.pending - len(self._pending) :]

    def _draft(self, by_row: dict[int, Sequence], proposals: list[Proposal], logits: list[Tensor]) -> None:
        """Draft each sequence's next position from its row of the latest sweep."""
        rows, sequences = list(by_row), list(by_row.values())
        second_logits = self._probe_second_prompt(sequences)
        drafts = list(map(self._new_draft, sequences, proposals, logits, second_logits))
        self.decoder.keep(rows, [row for row, draft in zip(rows, drafts, strict=True) if draft.is_pending])
        self._pending += [draft for draft in drafts if draft.is_pending]
        if not (self.plan.lockstep and self._pending):
            self._emit([[x] for x in drafts if not x.is_pending and x is x.sequence.drafts[0]])

    def _probe_second_prompt(self, sequences: list[Sequence]) -> list[Tensor | None]:
        if self.second_decoder is None:
            return [None] * len(sequences)
        meter.count(whole_sweeps=1)
        with meter.phase("probe"):
            logits = self.second_decoder.sweep([sequence.next_probe() for sequence in sequences])
        self.second_decoder.keep(range(len(sequences)), pending=[])
        return list(logits)

    def _new_draft(
        self, sequence: Sequence, proposal: Proposal, logits: Tensor, second: Tensor | None
    ) -> Draft:
        context = sequence.context
        if sequence.drafts:
            state = self._method.advance(sequence.drafts[-1], sequence.drafts[-1].proposal)
        else:
            state = sequence.steps[-1].state if sequence.steps else sequence.first_state
        draft = Draft(
            prompt=context.prompt,
            answer=context.answer,
            logits=logits,
            proposal=proposal.choice.token,
            likeliest=proposal.likeliest,
            lead=proposal.lead,
            state=state,
            vocabulary=self.plan.vocabulary,
            request_id=sequence.call.request_id,
            is_question=sequence.call.is_question,
            sequence=sequence,
            choice=proposal.choice,
            runners_up=proposal.runners_up,
            final_logits=logits,
        )
        if sequence.end is None and proposal.choice.is_finite:
            draft.second_logits = second if sequence.has_image else None
            draft.acts = self.plan.spec.gated_forward and sequence.has_image and self._method.acts(draft)
            draft.is_pending = draft.acts or self.plan.keeps_routes
        sequence.drafts.append(draft)
        return draft

    # Checking.

    def _check(self, running: list[Sequence]) -> None:
        """Run the method at all pending drafts, and emit those that hold."""
        objectives, measured = self._measure()
        gates = self._gates(measured)
        carried = self._probed(*self._gated_forward(gates, measured, running))
        self._emit([list(sequence.drafts) for sequence in running])
        if self.plan.keeps_routes and measured is not None:
            self._record_routes(objectives, measured, gates)
        self._pending = []
        self.decoder.clear_pending()
        self._draft_along(carried)

    def _measure(self) -> tuple[list[tuple[int, ...]], Measured | None]:
        """The pending drafts' objectives and the effects on those, if any are needed."""
        if not (self.plan.spec.effects and self._pending):
            return [], None
        objectives: list[tuple[int, ...]] = list(map(self._method.objective_tokens, self._pending))
        return objectives, measure(self.decoder, self._pending_logits(), objectives)

    def _pending_logits(self) -> list[Tensor]:
        return [draft.logits for draft in self._pending]

    def _gates(self, measured: Measured | None) -> Tensor:
        """(g_vis, g_txt) [pending, measured layer, head, 2], which are 1 where the method does not act."""
        plan, acting = self.plan, [row for row, draft in enumerate(self._pending) if draft.acts]
        with meter.phase("gates"):
            gates = self._pending[0].logits.new_ones((len(self._pending), *plan.gates_shape))
            if acting:
                effects = torch.zeros_like(gates) if measured is None else measured.effects
                rows = row_index(acting, gates.device)
                effects = effects[rows, plan.gated]
                chosen = self._method.gates_at([self._pending[row] for row in acting], effects)
                if getattr(chosen, "shape", None) != effects.shape:
                    raise InputError(
                        f"The gates of {self._method} must be a tensor of (g_vis, g_txt) with the shape of "
                        f"the effects, {list(effects.shape)}, not {getattr(chosen, 'shape', chosen)}."
                    )
                gates[rows, plan.gated] = chosen.to(gates)
            return gates

    def _gated_forward(
        self, gates: Tensor, measured: Measured | None, running: list[Sequence]
    ) -> tuple[list[Probe], Tensor]:
        """Give the drafts their gated logits. Returns the probes that rode along, and their logits."""
        acting = [row for row, draft in enumerate(self._pending) if draft.acts]
        if not acting:
            return [], gates
        carried = [probe for x in running for probe in self._lookahead.carried(x, len(running))]
        carried += self._guesses(carried, is_check=True)
        meter.count(whole_sweeps=bool(carried), upper_sweeps=not carried)
        rows = row_index(acting, gates.device)
        with meter.phase("gated forward"):
            logits = self.decoder.sweep(carried, acting, gates[rows])
        gated_logits = logits[len(carried) :]
        if measured is not None:  # A method may well make finite gates of effects that are not.
            gated_logits += replayed(_nan_unless_finite, _nan_unless_finite, measured.direction[rows])
        for row, draft_logits in zip(acting, gated_logits, strict=True):
            self._pending[row].gated_logits = draft_logits
        return carried, logits[: len(carried)]

    def _record_routes(self, objectives: list[tuple[int, ...]], measured: Measured, gates: Tensor) -> None:
        """Grounding is that of the emitted tokens, so it takes another backward pass if one has changed."""
        steps = [draft.emitted for draft in self._pending]
        emitted = [(step.token,) if step else own for step, own in zip(steps, objectives, strict=True)]
        effects = measured.effects[:, self.plan.gated]
        if emitted != objectives:
            measured = measure(self.decoder, self._pending_logits(), emitted)
        shares = measured.visual_shares(self.plan.scored)
        for row, step in enumerate(steps):
            if step:
                log_probability = self._pending[row].logits.log_softmax(-1)[step.token].clone()
                step.routes = StepRoutes(
                    effects[row], gates[row, self.plan.gated], shares[row], log_probability
                )

    # Emitting.

    def _emit(self, windows: list[list[Draft]]) -> None:
        """Emit each sequence's drafts for as long as they hold."""
        drafts = [draft for window in windows for draft in window]
        # Stateless rules decide all positions in one read. Any other must not see a position in vain.
        is_stateless = all(draft.sequence.call.rule.is_stateless for draft in drafts)
        if is_stateless:
            self._choose([x for x in drafts if x.acts or x.second_logits is not None])
        for column in zip_longest(*windows):
            holding = [draft for draft in column if draft and draft in draft.sequence.drafts]
            if not is_stateless:
                self._choose(holding)
            for draft in holding:
                draft.sequence.emit(self._step(draft))
            self._on_tokens()

    def _choose(self, drafts: list[Draft]) -> None:
        """Replace the drafts' choices by those from the method's logits."""
        if not drafts:
            return
        for draft in drafts:
            logits = draft.logits
            if draft.gated_logits is not None:
                logits = self._method.combine(draft, draft.gated_logits)
            if draft.second_logits is not None:
                logits = self._method.guide(logits, draft.second_logits)
            draft.final_logits = logits
        rules = [draft.sequence.call.rule for draft in drafts]
        contexts = [draft.sequence.context_after(draft.answer) for draft in drafts]
        logits = torch.stack([draft.final_logits for draft in drafts])
        for draft, choice in zip(drafts, choose(rules, contexts, logits, self._readout), strict=True):
            draft.choice = choice

    def _step(self, draft: Draft) -> Step:
        sequence, call, token = draft.sequence, draft.sequence.call, draft.choice.token
        acted = draft.acts or draft.second_logits is not None
        if sequence.end is not None and self.plan.padding is not None:
            step = Step(self.plan.padding, self.plan.padding, acted=False, state=draft.state)
        else:
            step = Step(token, draft.proposal, acted, self._method.advance(draft, token))
            self._counts.add([token], after=draft.prompt[-CONTEXT:] + draft.answer[-CONTEXT:])
            meter.count_token(changed=token != draft.proposal)
            if not draft.choice.is_finite:
                step.failure = non_finite("route effects or gated logits" if acted else "logits", draft.step)
        if sequence.reviewer and draft.gated_logits is not None:
            step.token_scores = reviews.scores_of(token, draft.logits, draft.gated_logits)
        if call.outputs_logits:
            step.logits = draft.final_logits.clone()
        if draft.choice.scores is not None:
            step.scores = draft.choice.scores.clone()
        call.rule.forget(sequence.row, draft.step)
        return step


def _nan_unless_finite(rows: Tensor) -> Tensor:
    """[row, 1], which is 0 for a finite row."""
    return (0 * rows).flatten(1).sum(1, keepdim=True)


@contextmanager
def open_loop(plan: Plan, pad: int | None = None, counts: NgramCounts | None = None) -> Iterator[Loop]:
    """`pad` is the call's padding token, in case the decoder has to go in lockstep."""
    with ExitStack() as stack:
        decoder = stack.enter_context(open_decoder(plan.anatomy, plan.spec))
        second_spec = plan.second_spec
        second_decoder = stack.enter_context(open_decoder(plan.anatomy, second_spec)) if second_spec else None
        if decoder.lockstep:
            plan.go_in_lockstep(pad)
        yield Loop(plan, decoder, second_decoder, counts or NgramCounts())

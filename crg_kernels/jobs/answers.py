"""Decoding one batch of prefilled requests by one method."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from torch import Tensor

from crg_kernels.hf.direct import decoding
from crg_kernels.hf.generate import GREEDY, Gating, gated_generate
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.method import Method, Request
from crg_kernels.models.prefill import Prefilled, Prefiller
from crg_kernels.models.vocabulary import Vocabulary, answer_pieces
from crg_kernels.runtime.interface import Decoder, Needs

Describe = Callable[[Any, int], Record]  # More fields for a row's record, from an output with routes.
_LOWEST_SCORE = -1e4  # Stands in for the -inf of a token that a method rules out.


class Answerer:
    def __init__(self, prefiller: Prefiller, describe: Describe | None = None) -> None:
        self._prefiller, self._describe = prefiller, describe
        self._model, self._processor = prefiller.chat.model, prefiller.chat.processor
        self._vocabulary = cache(partial(Vocabulary, model=self._model, processor=self._processor))

    def answer(
        self,
        method: Method,
        requests: Sequence[Request],
        own: Sequence[Prefilled],
        rival: Sequence[Prefilled],
    ) -> list[Record]:
        """The requests must agree in `question` and `max_new_tokens`."""
        anatomy, first = self._prefiller.anatomy, requests[0]
        config = method.config_for(first.question)
        inputs, processors, margins = self._prefiller.batch(own), list[Any](), list[float]()
        with ExitStack() as stack:
            if method.rival:
                needs = Needs(anatomy.gated_layers(config), config.backend, False, first.max_new_tokens)
                decoder = stack.enter_context(decoding(anatomy, config, self._prefiller.batch(rival), needs))
                processors.append(_Contrast(method, decoder))
            if first.question:
                processors.append(partial(_note_margins, margins, *answer_pieces(self._processor)))
            variant = method.variant(anatomy, requests)
            gating = Gating(config, self._vocabulary(config), variant=variant, discards_cache=True)
            options = {"max_new_tokens": first.max_new_tokens, "logits_processor": processors}
            output = gated_generate(
                self._model, gating, (), inputs | GREEDY | options | {"output_routes": bool(self._describe)}
            )
        records = self._records(output)
        for record, margin in zip(records, margins, strict=False):
            record["margin"] = margin
        return records

    def _records(self, output: Any) -> list[Record]:
        eos = self._model.generation_config.eos_token_id
        ends = set(eos) if isinstance(eos, list) else {eos}
        answers = output.sequences[:, -output.proposals.shape[1] :].tolist()
        records = []
        for row, (tokens, proposals) in enumerate(zip(answers, output.proposals.tolist(), strict=True)):
            tokens = tokens[: output.lengths[row]]
            records.append(
                {
                    "text": self._processor.tokenizer.decode(tokens, skip_special_tokens=True).strip(),
                    "tokens": len(tokens),
                    "changed": sum(a != b for a, b in zip(tokens, proposals, strict=False)),
                    "cut_off": tokens[-1] not in ends,
                }
                | (self._describe(output, row) if self._describe else {})
            )
        return records


class _Contrast:
    """A logits processor that feeds each emitted token to the rival prompt too."""

    def __init__(self, method: Method, decoder: Decoder) -> None:
        self._method, self._decoder, self._started = method, decoder, False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        rival = self._decoder.probe(ids[:, -1] if self._started else None)
        self._decoder.accept(1)
        self._started = True
        return self._method.contrast(scores.log_softmax(-1), rival.log_softmax(-1))


def _note_margins(margins: list[float], yes: int, no: int, ids: Tensor, scores: Tensor) -> Tensor:
    if not margins:
        margins += scores[:, [no, yes]].clamp(min=_LOWEST_SCORE).diff()[:, 0].tolist()
    return scores

"""A model's gated `generate`: transformers prepares the call, and our loop decodes."""

import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from crg_kernels import meter, ops
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.call import Call
from crg_kernels.decoding.loop import open_loop
from crg_kernels.decoding.ngrams import NgramCounts
from crg_kernels.decoding.plan import Plan
from crg_kernels.decoding.transcript import Transcript
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.hf.options import GREEDY, refuse_other_modes, with_stop_strings_as_criterion
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.arithmetic import prefilling
from crg_kernels.models.caches import CACHE_KEY, passed_cache, require_room
from crg_kernels.models.history import recall_second_cache
from crg_kernels.models.mrope import later_turn_positions
from crg_kernels.models.prompt import Prompt
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime import routing

_POSITIONAL = [
    name for name in inspect.signature(GenerationMixin.generate).parameters if name not in ("self", "kwargs")
]


class Gating(NamedTuple):
    """How one model is gated."""

    config: CRGConfig
    vocabulary: Vocabulary
    ignores_processors: bool = False  # Such as a checkpoint's repetition penalty.


def gated_generate(
    model: Any, gating: Gating, args: tuple[Any, ...], kwargs: dict[str, Any], generate: Any = None
) -> Any:
    """`model.generate(*args, **kwargs)`, gated. `generate` is the one to wrap, if not that of its class."""
    kwargs = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
    anatomy = Anatomy(model)
    anatomy.require_unsharded()
    if (handler := routing.handler_of(anatomy.model)) is not None and handler.sets_gates:
        raise UnsupportedError(
            "In crg.gated, a gated generate or crg.effects would set gates too. Use one or the other."
        )
    decoding = _Decoding(anatomy, gating, kwargs)
    if kwargs.get("position_ids") is None:
        positions = later_turn_positions(anatomy, kwargs)
        kwargs |= {} if positions is None else {"position_ids": positions}
    with decoding.preparation:  # `generate` may run the vision tower before it hands over.
        decoding.preparation.enter_context(prefilling(anatomy.model))
        result = _hand_over(model, generate or type(model).generate.__get__(model), kwargs, decoding.decode)
    if not decoding.has_run:
        raise UnsupportedError(
            f"{anatomy.name} has a generate of its own, which ran without CRG. "
            "Load the model without its custom generate."
        )
    return result


def prepare_call(model: Any, ids: Tensor, options: dict[str, Any]) -> Call:
    """What `generate` makes of these options for a prompt, without decoding anything."""
    return _prepared(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | options).call()


def is_gated(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments come from `gated_generate`."""
    return isinstance(getattr(kwargs.get("custom_generate"), "__self__", None), _Decoding)


class _Prepared:
    """Takes the place of a decoding loop, to which `generate` passes its arguments by these names."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> None:
        self.ids, self.processors, self.criteria = input_ids, logits_processor, stopping_criteria
        self.options, self.model_kwargs = generation_config, model_kwargs

    def call(self, callers_processors: Collection[Any] = ()) -> Call:
        return Call(self.ids, self.processors, self.criteria, self.options, callers_processors)

    def prompt(self, anatomy: Anatomy, visual_mask: Tensor | None) -> Prompt:
        mask_length = getattr(self.options, "_mask_length", None)  # `generate` drops a mask of ones.
        return Prompt(anatomy, self.ids, self.model_kwargs, visual_mask, mask_length)


def _prepared(model: Any, kwargs: dict[str, Any]) -> _Prepared:
    return _hand_over(model, GenerationMixin.generate.__get__(model), kwargs, _Prepared)


def _hand_over(model: Any, generate: Any, kwargs: dict[str, Any], loop: Callable[..., Any]) -> Any:
    """Have `generate` prepare a call that we can decode, and hand it to `loop`."""
    settings = {name: value for name, value in kwargs.items() if name not in _POSITIONAL}
    options, _ = model._prepare_generation_config(kwargs.get("generation_config"), **settings)
    refuse_other_modes(options, kwargs)
    return generate(**with_stop_strings_as_criterion(options, kwargs) | {"custom_generate": loop})


class _Decoding:
    """Takes from a call's arguments what `generate` would reject, or not pass on to a custom loop."""

    def __init__(self, anatomy: Anatomy, gating: Gating, kwargs: dict[str, Any]) -> None:
        self._anatomy, self._gating, self._arguments = anatomy, gating, kwargs
        self._visual_mask = kwargs.pop("visual_mask", None)
        self._keeps_routes = bool(kwargs.pop("output_routes", False))
        self._inquires = kwargs.pop("output_doubts", None)
        if self._inquires is None:
            self._inquires = self._keeps_routes and gating.vocabulary.can_ask()
        self._counts = kwargs.pop("ngram_counts", None)
        if not isinstance(self._counts, NgramCounts | None):
            raise InputError(f"ngram_counts must be a crg.NgramCounts, not {type(self._counts).__name__}.")
        self.has_run = False
        self.preparation = ExitStack()  # It is closed before the first token.

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        prepared = _Prepared(*args, **kwargs)
        if self._gating.ignores_processors:
            prepared.processors = LogitsProcessorList()
        call = prepared.call(self._arguments.get("logits_processor") or ())
        if (self._keeps_routes or self._inquires) and not call.as_dict:
            raise InputError(
                "output_routes=True needs return_dict_in_generate=True, and so does output_doubts."
            )
        prompt = prepared.prompt(self._anatomy, self._visual_mask)
        require_room(prompt.cache, prompt.length - 1 + call.limit)
        second_prompt = None
        if self._gating.config.method.overrides("second_prompt"):
            second_prompt = self._second_prompt(prompt, prepared.options.num_return_sequences)
        self.preparation.close()
        returns_cache = call.as_dict and prepared.options.use_cache
        return self._run(
            call, prompt, second_prompt, returns_cache or passed_cache(self._arguments) is not None
        )

    def _run(self, call: Call, prompt: Prompt, second_prompt: Prompt | None, keeps_cache: bool) -> Any:
        config, vocabulary, _ = self._gating
        rows = [(call, row) for row in range(len(call.ids))]
        plan = Plan(
            self._anatomy, config, vocabulary, len(rows), call.limit, self._keeps_routes, self._inquires
        )
        if len(rows) > 1 and not call.rule.is_stateless:
            plan.go_in_lockstep(call.pad)
        elif keeps_cache or call.outputs_scores or call.outputs_logits:  # These cover the padding too.
            plan.padding = call.pad
        with open_loop(plan, call.pad, self._counts) as loop:
            sequences = loop.add(rows, prompt, second_prompt)
            transcript = Transcript(sequences, plan, self._arguments.get("streamer"))
            with meter.phase("other"):
                while loop.running():
                    loop.advance(on_tokens=transcript.update)
            for sequence in sequences if self._inquires else ():
                sequence.inquire()
            if keeps_cache:
                answers = transcript.answers
                length = prompt.length - 1 + answers.shape[1]
                loop.decoder.export(prompt, length)
                if loop.second_decoder and second_prompt:
                    loop.second_decoder.export(second_prompt, length)
                prompt.remember(answers, second_prompt and second_prompt.cache)
        return (
            transcript.output(prompt.cache if keeps_cache else None) if call.as_dict else transcript.sequences
        )

    def _second_prompt(self, prompt: Prompt, copies: int) -> Prompt:
        """It starts from the call's own arguments, as `generate` may have encoded and repeated the images."""
        model = self._anatomy.model
        read = inspect.signature(model.forward).parameters
        inputs: dict[str, Any] = {
            name: x for name, x in self._arguments.items() if name in read and isinstance(x, Tensor | dict)
        }
        kinds = prompt.kinds[::copies]
        inputs |= {"input_ids": prompt.ids[::copies], "attention_mask": (kinds != ops.PADDING).long()}
        if (positions := prompt.kwargs.get("position_ids")) is not None:
            inputs["position_ids"] = positions[..., ::copies, :]
        second = self._gating.config.method.second_prompt(inputs, kinds == ops.VISUAL)
        options = GREEDY | {"max_new_tokens": 1, "do_sample": copies > 1, "num_return_sequences": copies}
        if prompt.past:
            options[CACHE_KEY] = recall_second_cache(prompt.cache)
        return _prepared(model, second | options).prompt(self._anatomy, prompt.kinds == ops.VISUAL)

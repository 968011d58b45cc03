"""A model's gated `generate`: transformers prepares the call, and our loop decodes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from crg_kernels import meter, ops
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.call import Call
from crg_kernels.decoding.loop import open_loop
from crg_kernels.decoding.plan import Plan
from crg_kernels.decoding.transcript import Transcript
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.hf.options import refuse_other_modes, with_stop_strings_as_criterion
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.caches import CACHE_KEY, passed_cache, require_room
from crg_kernels.models.history import recall_second_cache
from crg_kernels.models.mrope import later_turn_positions
from crg_kernels.models.prompt import PER_TOKEN, Prompt, prompt_of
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
    result = _prepare(model, generate or type(model).generate.__get__(model), kwargs, decoding.decode)
    if not decoding.has_run:
        raise UnsupportedError(
            f"{anatomy.name} has a generate of its own, which ran without CRG. "
            "Load the model without its custom generate."
        )
    return result


def prepare_call(model: Any, ids: Tensor, options: dict[str, Any]) -> Call:
    """What `generate` makes of these options for a prompt, without decoding anything."""

    def note(
        model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **rest: Any
    ) -> Call:
        return Call(input_ids, logits_processor, stopping_criteria, rest["generation_config"])

    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return _prepare(model, GenerationMixin.generate.__get__(model), inputs | options, note)


def is_gated(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments come from `gated_generate`."""
    return isinstance(getattr(kwargs.get("custom_generate"), "__self__", None), _Decoding)


def _prepare(model: Any, generate: Any, kwargs: dict[str, Any], loop: Callable[..., Any]) -> Any:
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
        self.has_run = False

    def decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """transformers passes on only the arguments that its own loop takes, under these names."""
        self.has_run = True
        if self._gating.ignores_processors:
            logits_processor = LogitsProcessorList()
        callers_processors = self._arguments.get("logits_processor") or ()
        call = Call(input_ids, logits_processor, stopping_criteria, generation_config, callers_processors)
        if self._keeps_routes and not call.as_dict:
            raise InputError("output_routes=True needs return_dict_in_generate=True.")
        mask_length = getattr(generation_config, "_mask_length", None)  # It drops a mask of ones.
        prompt = Prompt(self._anatomy, input_ids, model_kwargs, self._visual_mask, mask_length)
        require_room(prompt.cache, prompt.length - 1 + call.limit)
        keeps_cache = passed_cache(self._arguments) is not None or (
            call.as_dict and generation_config.use_cache
        )
        return self._run(call, prompt, keeps_cache)

    def _run(self, call: Call, prompt: Prompt, keeps_cache: bool) -> Any:
        config, vocabulary, _ = self._gating
        rows = [(call, row) for row in range(len(call.ids))]
        plan = Plan(self._anatomy, config, vocabulary, len(rows), call.limit, self._keeps_routes)
        if len(rows) > 1 and not call.rule.is_stateless:
            plan.go_in_lockstep(call.pad)
        elif keeps_cache or call.outputs_scores or call.outputs_logits:  # These cover the padding too.
            plan.padding = call.pad
        second_prompt = self._second_prompt(prompt) if plan.second_needs else None
        with open_loop(plan, call.pad) as loop:
            sequences = loop.add(rows, prompt, second_prompt)
            transcript = Transcript(sequences, plan, self._arguments.get("streamer"))
            with meter.phase("other"):
                while loop.running():
                    loop.advance(on_tokens=transcript.update)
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

    def _second_prompt(self, prompt: Prompt) -> Prompt:
        """It starts from the call's own arguments, as `generate` may already have encoded the images."""
        model = self._anatomy.model
        given = {name: x for name, x in self._arguments.items() if isinstance(x, Tensor)}
        ids = given.get("inputs", given.pop("input_ids", None))
        given = {name: x for name, x in given.items() if name not in _POSITIONAL and "token_id" not in name}
        copies = len(prompt.kinds) // len(given["inputs_embeds"] if ids is None else ids)
        _, inputs = model._expand_inputs_for_generation(expand_size=copies, input_ids=ids, **given)
        inputs |= {name: prompt.kwargs[name] for name in PER_TOKEN if prompt.kwargs.get(name) is not None}
        inputs |= {"input_ids": prompt.ids, "attention_mask": (prompt.kinds != ops.PADDING).long()}
        visual = prompt.kinds == ops.VISUAL
        second = self._gating.config.method.second_prompt(inputs, visual)
        cache = recall_second_cache(prompt.cache) if prompt.past else None
        return prompt_of(self._anatomy, {**second, "visual_mask": visual, CACHE_KEY: cache})

"""A model's gated `generate`: transformers prepares the call, and our loop decodes."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from crg_kernels import meter, ops
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.layers import Layers
from crg_kernels.decoding.lookahead import Lookahead
from crg_kernels.decoding.loop import Loop
from crg_kernels.decoding.rule import Rule
from crg_kernels.decoding.transcript import Transcript
from crg_kernels.decoding.variant import Variant
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.caches import passed_cache, require_room
from crg_kernels.models.mrope import later_turn_positions
from crg_kernels.models.prompt import Prompt
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime import routing
from crg_kernels.runtime.engine import engine_of
from crg_kernels.runtime.interface import Needs

_POSITIONAL = [
    name for name in inspect.signature(GenerationMixin.generate).parameters if name not in ("self", "kwargs")
]
_REFUSED_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus")
_REFUSED_OPTIONS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "token_healing")
_REFUSED_CACHES = ("paged", "quantized", "offloaded")

# These override whatever the checkpoint's generation config asks for.
GREEDY = {
    "max_length": None,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
    "return_dict_in_generate": True,
}


class Gating(NamedTuple):
    """How one model is gated."""

    config: CRGConfig
    vocabulary: Vocabulary
    plain: bool = False  # Whether to ignore the logits processors, such as a checkpoint's repetition penalty.
    variant: Variant = Variant()
    discards_cache: bool = False  # Whether nobody will read the cache afterwards.


def gated_generate(
    model: Any, gating: Gating, args: tuple[Any, ...], kwargs: dict[str, Any], generate: Any = None
) -> Any:
    """`model.generate(*args, **kwargs)`, gated. `generate` is the one to wrap, if not that of its class."""
    kwargs = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
    anatomy = Anatomy(model)
    request = _Request(anatomy, gating, kwargs)
    if (
        kwargs.get("position_ids") is None
        and (positions := later_turn_positions(anatomy, kwargs)) is not None
    ):
        kwargs["position_ids"] = positions
    generate = generate or type(model).generate.__get__(model)
    # The handler keeps this call's prefill from counting as an ungated run.
    with routing.swapped(anatomy), routing.handling(anatomy, routing.Handler()):
        result = generate(**kwargs | {"custom_generate": request.decode})
    if not request.decoded:
        raise UnsupportedError(
            f"{anatomy.name} has a generate of its own, which ran without CRG. "
            "Load the model without its custom generate."
        )
    return result


def is_gated(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments come from `gated_generate`."""
    return isinstance(getattr(kwargs.get("custom_generate"), "__self__", None), _Request)


class _Request:
    """Checks a call's arguments, and takes from them what `generate` would not pass on to a custom loop."""

    def __init__(self, anatomy: Anatomy, gating: Gating, kwargs: dict[str, Any]) -> None:
        self._config, self._vocabulary, self._plain, self._variant, self._discards_cache = gating
        self.anatomy = anatomy
        self.decoded = False
        self._visual_mask = kwargs.pop("visual_mask", None)
        self._routes = bool(kwargs.pop("output_routes", False))
        self._streamer, self._user_cache = kwargs.get("streamer"), passed_cache(kwargs) is not None
        if (handler := routing.handler_of(anatomy.model)) is not None and handler.sets_gates:
            raise UnsupportedError(
                "In crg.gated, a gated generate or crg.effects would set gates too. Use one or the other."
            )
        settings = {name: value for name, value in kwargs.items() if name not in _POSITIONAL}
        options, _ = anatomy.model._prepare_generation_config(kwargs.get("generation_config"), **settings)
        _refuse_other_modes(options, kwargs)
        if self._routes and not options.return_dict_in_generate:
            raise InputError("output_routes=True needs return_dict_in_generate=True.")
        if options.stop_strings is not None:
            if (tokenizer := kwargs.get("tokenizer")) is None:
                raise InputError(
                    "stop_strings needs the tokenizer: pass tokenizer=processor.tokenizer to generate."
                )
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # Servers pass a processor.
            strings = StopStringCriteria(tokenizer, options.stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList(
                [strings, *(kwargs.get("stopping_criteria") or ())]
            )
            kwargs["stop_strings"] = None
        self._engine = engine_of(anatomy.model)
        self._pool = self._engine.fused(self.anatomy, self._config)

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
        self.decoded, config = True, self._config
        mask_length = getattr(generation_config, "_mask_length", None)  # It drops a mask of ones.
        prompt = Prompt(self.anatomy, input_ids, model_kwargs, self._visual_mask, mask_length)
        transcript = Transcript(input_ids, stopping_criteria, generation_config, self._streamer, self._routes)
        require_room(prompt.cache, prompt.length - 1 + transcript.limit)
        sighted = (prompt.kinds == ops.VISUAL).any(1).tolist()
        measures = self._routes or (config.intervenes and any(sighted))
        layers = Layers.plan(self.anatomy, config, self._routes)
        lookahead = Lookahead()
        if self._pool is not None:
            lookahead = Lookahead.plan(config, len(sighted), self._pool.stack.device.type, self._routes)
        keeps_cache = self._user_cache or (transcript.as_dict and generation_config.use_cache)
        keeps_cache = keeps_cache and not self._discards_cache
        needs = Needs(
            layers.measured,
            config.backend,
            measures,
            transcript.limit,
            keeps_cache,
            lookahead.depth,
            lookahead.carry,
            self._variant.attend,
        )
        rule = Rule(
            LogitsProcessorList() if self._plain else logits_processor, bool(generation_config.do_sample)
        )
        with self._engine.decoder(self.anatomy, self._pool, prompt, needs) as decoder, meter.phase("other"):
            Loop(
                decoder, transcript, rule, config, self._vocabulary, lookahead, sighted, layers, self._variant
            ).run()
        if keeps_cache:
            prompt.remember()
        return transcript.result(prompt.cache if keeps_cache else None, layers.measured[layers.gated])


def _refuse_other_modes(options: Any, kwargs: dict[str, Any]) -> None:
    refused = [name for name in _REFUSED_ARGUMENTS if kwargs.get(name) not in (None, False)]
    refused += [name for name in _REFUSED_OPTIONS if getattr(options, name, None)]
    if any(kind in (options.cache_implementation or "") for kind in _REFUSED_CACHES):
        refused.append(f"cache_implementation={options.cache_implementation!r}")
    if (mode := options.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        causes = (
            "force_words_ids",
            "constraints",
            "penalty_alpha",
            "dola_layers",
            "prompt_lookup_num_tokens",
        )
        cause = (
            "num_beams"
            if options.num_beams > 1
            else next((x for x in causes if getattr(options, x, None)), "")
        )
        refused.append(mode.value.replace("_", " ") + (f" ({cause})" if cause else ""))
    if refused:
        raise UnsupportedError(
            f"CRG gates greedy and sampled decoding, and does not support {' or '.join(refused)}. "
            "Leave that out of the call and the generation config, or call crg.disable(model) first."
        )

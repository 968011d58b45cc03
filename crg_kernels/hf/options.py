"""The options of `generate`: which we refuse, and which we set for our own calls."""

from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from crg_kernels.errors import InputError, UnsupportedError

_REFUSED_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus")
_REFUSED_OPTIONS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "token_healing")
_REFUSED_CACHES = ("paged", "quantized", "offloaded")
_OTHER_MODES = (
    "force_words_ids",
    "constraints",
    "penalty_alpha",
    "dola_layers",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
)

# Where we make the call, we choose how to decode. A checkpoint keeps its stop tokens and penalties.
OVERRIDDEN_OPTIONS = (
    *_REFUSED_OPTIONS,
    *_OTHER_MODES,
    "cache_config",
    "cache_implementation",
    "max_time",
    "num_beam_groups",
    "stop_strings",
)
GREEDY = dict.fromkeys(OVERRIDDEN_OPTIONS) | {
    "max_length": None,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": True,
    "use_cache": True,
}


def refuse_other_modes(options: Any, kwargs: dict[str, Any]) -> None:
    refused = [name for name in _REFUSED_ARGUMENTS if kwargs.get(name) not in (None, False)]
    refused += [name for name in _REFUSED_OPTIONS if getattr(options, name, None)]
    if any(kind in (options.cache_implementation or "") for kind in _REFUSED_CACHES):
        refused.append(f"cache_implementation={options.cache_implementation!r}")
    mode = options.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        causes = ["num_beams"] if options.num_beams > 1 else []
        causes += [name for name in _OTHER_MODES if getattr(options, name, None)]
        refused.append(
            f"{mode.value.replace('_', ' ')} ({', '.join(causes) or 'from the generation config'})"
        )
    if refused:
        raise UnsupportedError(
            f"CRG gates greedy and sampled decoding, and does not support {' or '.join(refused)}. "
            "Leave that out of the call and the generation config, or call crg.disable(model) first."
        )


def with_stop_strings_as_criterion(options: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`generate` passes no tokenizer on for a custom loop, and then misses it."""
    if options.stop_strings is None:
        return kwargs
    if (tokenizer := kwargs.get("tokenizer")) is None:
        raise InputError("stop_strings needs the tokenizer: pass tokenizer=processor.tokenizer to generate.")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # Servers pass a processor.
    criteria = [StopStringCriteria(tokenizer, options.stop_strings), *(kwargs.get("stopping_criteria") or ())]
    return kwargs | {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}

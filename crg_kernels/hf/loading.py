"""Loading a checkpoint for the commands, so that whatever is wrong with it is one message."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, GenerationMixin

from crg_kernels.errors import InputError
from crg_kernels.inputs.chat import MATCH_THE_PROCESSOR

# The commands choose how to decode and what to return. A checkpoint keeps its stop tokens and penalties.
_OVERRIDDEN_OPTIONS = (
    "assistant_early_exit",
    "cache_config",
    "cache_implementation",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "max_time",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "stop_strings",
    "token_healing",
    "use_cache",
)
_FEATURE_PLACERS = ("get_placeholder_mask", "inputs_merger")  # They match image features with image tokens.


@contextmanager
def loading(name: str) -> Iterator[None]:
    """For a block that only calls transformers' loaders."""
    try:
        yield
    except Exception as error:  # A damaged file fails in whichever parser reads it.
        cause = str(error).strip() if isinstance(error, OSError | ValueError) else repr(error)
        raise InputError(
            f"Cannot load {name}: {cause}\n"
            "--model takes a model id or folder with whole files, safetensors weights and no remote code."
        ) from error


def load_network(name: str, config: Any, dtype: str, device: torch.device) -> Any:
    quantised = getattr(config, "quantization_config", None) is not None
    with loading(name):
        network = AutoModelForImageTextToText.from_pretrained(
            name,
            dtype=dtype,
            device_map={"": device} if quantised else None,  # Quantised weights cannot always be moved.
            use_safetensors=True,
            trust_remote_code=False,
        )
    if not quantised:
        network.to(device)
    for option in _OVERRIDDEN_OPTIONS:
        setattr(network.generation_config, option, None)
    _check_generation_config(name, network)
    _explain_mismatches(network)
    return network


def _check_generation_config(name: str, network: Any) -> None:
    """transformers checks most values as it prepares a call. This prepares one, and decodes nothing."""

    def decode(model: Any, input_ids: Tensor, **_: Any) -> Tensor:
        return input_ids

    ids = torch.zeros(1, 1, dtype=torch.long, device=network.device)
    options = {"do_sample": False, "max_length": None, "max_new_tokens": 1, "custom_generate": decode}
    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about this call's lengths.
            GenerationMixin.generate(network, ids, attention_mask=torch.ones_like(ids), **options)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"transformers rejects the generation config of {name}: {str(error).rstrip('.')}. "
            "Correct or remove its generation_config.json."
        ) from error


def _explain_mismatches(network: Any) -> None:
    """Only the model can tell, halfway through a forward pass, that the processor is not its own."""
    base = network.base_model
    for method in _FEATURE_PLACERS:
        if hasattr(base, method):
            _explain_failures(base, method, "image tokens do not match the model's image features")
    tower = network.get_encoder(modality="image")
    if hasattr(tower, "embeddings"):
        _explain_failures(tower.embeddings, "forward", "images do not fit the model's vision tower")


def _explain_failures(module: Any, method: str, problem: str) -> None:
    original = getattr(module, method)

    @wraps(original)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            cause = str(error).strip().rstrip(".")
            raise InputError(f"The processor's {problem} ({cause}). {MATCH_THE_PROCESSOR}") from error

    setattr(module, method, explained)

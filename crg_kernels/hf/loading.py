"""Loading a checkpoint for the commands, so that whatever is wrong with it is one message."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from crg_kernels.errors import InputError
from crg_kernels.hf.generate import prepare_call
from crg_kernels.hf.options import GREEDY, OVERRIDDEN_OPTIONS
from crg_kernels.inputs.chat import MATCH_THE_PROCESSOR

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
    for option in (*OVERRIDDEN_OPTIONS, "num_beams", "num_return_sequences", "use_cache"):
        setattr(network.generation_config, option, None)
    _check_generation_config(name, network)
    _explain_mismatches(network)
    return network


def _check_generation_config(name: str, network: Any) -> None:
    """transformers checks most values as it prepares a call. This prepares one, and decodes nothing."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=network.device)
    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about this call's lengths.
            prepare_call(network, ids, GREEDY | {"max_new_tokens": 1})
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

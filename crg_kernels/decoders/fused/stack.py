"""Recognises a decoder that is exactly Llama-shaped. The weights stay in the model's own modules."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.activations import SiLUActivation

from crg_kernels.decoders import routing
from crg_kernels.decoders.anatomy import Anatomy

_MROPE_DECODERS = ("Qwen2VLTextModel", "Qwen2_5_VLTextModel", "Qwen3VLTextModel")
_DECODERS = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model", *_MROPE_DECODERS)
_PLAIN_MODULES = (nn.Linear, nn.SiLU, SiLUActivation, nn.Embedding, nn.ModuleList)
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


class NotFusable(Exception):
    """The general decoder must run; the message says why."""


class Stack:
    """A decoder's layers and sizes. Raises NotFusable if bypassing its modules could change a result."""

    def __init__(self, anatomy: Anatomy) -> None:
        decoder, self.head, self.norm = anatomy.decoder, anatomy.head, anatomy.norm
        home = type(decoder).__module__
        if not is_llama_shaped(anatomy):
            raise NotFusable(f"{type(decoder).__name__} is not a Llama, Mistral, Qwen2 or Qwen3 decoder")
        modules = [*decoder.modules(), self.head]
        for module in modules:
            if type(module) not in _PLAIN_MODULES and type(module).__module__ != home:
                raise NotFusable(f"it contains a {type(module).__module__}.{type(module).__name__}")
        for module in (anatomy.model, anatomy.model.base_model, *modules):
            if "forward" in vars(module) or _has_foreign_hooks(module):
                raise NotFusable(f"its {type(module).__name__} has a hook or a replaced forward")
        weights = [x for module in modules for x in module._parameters.values() if x is not None]
        self.device, self.dtype = weights[0].device, weights[0].dtype
        expected = (nn.Parameter, self.device, self.dtype, 1)
        if any((type(x), x.device, x.dtype, x.stride(-1)) != expected for x in weights):
            raise NotFusable("its weights are not plain tensors of one dtype on one device")
        if self.device.type not in ("cpu", "cuda"):
            raise NotFusable(f"it is on {self.device.type}")
        if torch.is_autocast_enabled(self.device.type):
            raise NotFusable("autocast is on")

        self.layers: list[Any] = anatomy.layers[: decoder.config.num_hidden_layers]
        self.embed, self.rotary = decoder.get_input_embeddings(), decoder.rotary_emb
        attention = self.layers[0].self_attn
        if attention.training and attention.attention_dropout:
            raise NotFusable("it is in training mode, with dropout")
        if any(kind in self.rotary.rope_type for kind in _LENGTH_DEPENDENT_ROPE):
            raise NotFusable(f"its {self.rotary.rope_type} RoPE changes with the length")
        if len({tuple(x.shape for x in layer.parameters()) for layer in self.layers}) > 1:
            raise NotFusable("its layers differ in shape")
        self.hidden, self.vocabulary = self.head.in_features, len(self.head.weight)
        self.inner, self.head_size = len(self.layers[0].mlp.up_proj.weight), attention.head_dim
        self.heads, self.kv_heads = (
            len(x.weight) // self.head_size for x in (attention.q_proj, attention.k_proj)
        )
        self.mrope = type(decoder).__name__ in _MROPE_DECODERS
        self.norms_qk = hasattr(attention, "q_norm")
        self.windows = [getattr(x, "sliding_window", 0) for x in DynamicCache(config=decoder.config).layers]
        # A captured pass holds all of these by value.
        self.fingerprint = (
            [(x.data_ptr(), x.shape, x.stride()) for x in weights],
            [(id(x), vars(x).get("variance_epsilon"), vars(x).get("scaling")) for x in modules],
            (self.device, self.dtype, self.windows),
        )


def is_llama_shaped(anatomy: Anatomy) -> bool:
    kind = type(anatomy.decoder)
    return kind.__name__ in _DECODERS and kind.__module__.startswith("transformers.models.")


def _has_foreign_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # transformers leaves idle hooks behind once hidden states have been asked for.
    return any(
        hook is not routing.on_enter
        and getattr(hook, "__module__", "") != "transformers.utils.output_capturing"
        for hook in hooks
    )

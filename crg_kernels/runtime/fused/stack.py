"""Recognises a decoder that is exactly Llama-shaped. The weights stay in the model's own modules."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.activations import SiLUActivation

from crg_kernels.models.anatomy import MROPE_DECODERS, Anatomy
from crg_kernels.runtime.fused.provenance import Modified, stock_code

_PLAIN_MODULES = (nn.Linear, nn.SiLU, SiLUActivation, nn.Embedding, nn.ModuleList)
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")
_NORMS = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm")
# By a module's name: how its class's name may end, and the tensors that it may hold.
_PARTS: dict[str, tuple[tuple[str, ...], set[str]]] = {
    "": (("Model",), set()),
    "rotary_emb": (("RotaryEmbedding",), {"inv_freq", "original_inv_freq"}),
    "embed_tokens": (("Embedding",), {"weight"}),
    "layers": (("ModuleList",), set()),
    "layer": (("DecoderLayer",), set()),
    "self_attn": (("Attention",), set()),
    "mlp": (("MLP",), set()),
    "act_fn": (("SiLU", "SiLUActivation"), set()),
    **dict.fromkeys(_PROJECTIONS, (("Linear",), {"weight", "bias"})),
    **dict.fromkeys(_NORMS, (("RMSNorm",), {"weight"})),
}


class NotFusable(Exception):
    """The general decoder must run; the message says why."""


class Stack:
    """A decoder's layers and sizes. Raises NotFusable if bypassing its modules could change a result."""

    def __init__(self, anatomy: Anatomy) -> None:
        decoder, self.head, self.norm = anatomy.decoder, anatomy.head, anatomy.norm
        if not anatomy.is_llama_shaped:
            raise NotFusable(f"{type(decoder).__name__} is not a Llama, Mistral, Qwen2 or Qwen3 decoder")
        _require_known_parts(anatomy)
        modules = [*decoder.modules(), self.head]
        try:
            code = stock_code([anatomy.model, anatomy.model.base_model, *modules])
        except Modified as error:
            raise NotFusable(str(error)) from error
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
        self.mrope = type(decoder).__name__ in MROPE_DECODERS
        self.norms_qk = hasattr(attention, "q_norm")
        self.windows = [getattr(x, "sliding_window", 0) for x in DynamicCache(config=decoder.config).layers]
        # A captured pass holds all of these by value.
        self.fingerprint = (
            [(x.data_ptr(), x.shape, x.stride()) for x in weights],
            [(id(x), vars(x).get("variance_epsilon"), vars(x).get("scaling")) for x in modules],
            (self.device, self.dtype, self.windows),
            code,
        )


def _require_known_parts(anatomy: Anatomy) -> None:
    """Each module must be of the kind that its name stands for, and hold nothing that we do not read."""
    family = type(anatomy.decoder).__module__
    for path, module in (*anatomy.decoder.named_modules(), ("lm_head", anatomy.head)):
        name = path.rpartition(".")[2]
        part = _PARTS.get("layer" if name.isdecimal() else name)
        if part is None:
            raise NotFusable(f"it has an added module, {path}")
        endings, tensors = part
        kind = type(module)
        shipped = kind in _PLAIN_MODULES or kind.__module__ == family
        if not shipped or not kind.__name__.endswith(endings):
            raise NotFusable(f"its {name} is a {kind.__module__}.{kind.__name__}")
        if added := {*module._parameters, *module._buffers} - tensors:
            raise NotFusable(f"its {kind.__name__} has an added tensor, {min(added)}")
    if any(module.layer_idx != index for index, module in anatomy.attention.items()):
        raise NotFusable("its layers have been removed, repeated or reordered")

"""What one decoder layer of each family computes. The buffers and the backward pass are derived from that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crg_kernels.models.anatomy import LLAMA_SHAPED_DECODERS
from crg_kernels.runtime.fused.graph import Graph
from crg_kernels.runtime.fused.operations import Value


def _attention(
    graph: Graph, module: Any, x: Value, layer_type: str | None = None, softcap: float | None = None
) -> Value:
    """Up to the output projection."""
    q, k, v = (graph.linear(projection, x) for projection in (module.q_proj, module.k_proj, module.v_proj))
    if hasattr(module, "q_norm"):
        q, k = graph.norm(module.q_norm, q), graph.norm(module.k_norm, k)
    q, k = graph.rope(q, module.head_dim, layer_type), graph.rope(k, module.head_dim, layer_type)
    return graph.attention(module, q, k, v, softcap)


def _mlp(graph: Graph, module: Any, x: Value, residual: Value | None = None) -> Value:
    gate, up = graph.linear(module.gate_proj, x), graph.linear(module.up_proj, x)
    return graph.linear(module.down_proj, graph.gated_activation(module.act_fn, gate, up), residual)


def _llama(graph: Graph, layer: Any, hidden: Value) -> Value:
    heads = _attention(graph, layer.self_attn, graph.norm(layer.input_layernorm, hidden))
    hidden = graph.linear(layer.self_attn.o_proj, heads, residual=hidden)
    return _mlp(graph, layer.mlp, graph.norm(layer.post_attention_layernorm, hidden), residual=hidden)


def _after_gemma_attention(graph: Graph, layer: Any, hidden: Value, heads: Value) -> Value:
    """From Gemma 2 on, each block's output is normalised too."""
    attended = graph.linear(layer.self_attn.o_proj, heads)
    hidden = graph.norm(layer.post_attention_layernorm, attended, residual=hidden)
    fed_forward = _mlp(graph, layer.mlp, graph.norm(layer.pre_feedforward_layernorm, hidden))
    return graph.norm(layer.post_feedforward_layernorm, fed_forward, residual=hidden)


def _gemma2(graph: Graph, layer: Any, hidden: Value) -> Value:
    normed = graph.norm(layer.input_layernorm, hidden)
    heads = _attention(graph, layer.self_attn, normed, softcap=layer.self_attn.attn_logit_softcapping)
    return _after_gemma_attention(graph, layer, hidden, heads)


def _gemma3(graph: Graph, layer: Any, hidden: Value) -> Value:
    normed = graph.norm(layer.input_layernorm, hidden)
    heads = _attention(graph, layer.self_attn, normed, layer.self_attn.layer_type)
    return _after_gemma_attention(graph, layer, hidden, heads)


def _gemma4(graph: Graph, layer: Any, hidden: Value) -> Value:
    heads = _gemma4_attention(graph, layer.self_attn, graph.norm(layer.input_layernorm, hidden))
    hidden = _after_gemma_attention(graph, layer, hidden, heads)
    if layer.hidden_size_per_layer_input:
        gate = graph.linear(layer.per_layer_input_gate, hidden)
        gated = graph.gated_activation(layer.act_fn, gate, graph.input(gate.width))
        projected = graph.linear(layer.per_layer_projection, gated)
        hidden = graph.norm(layer.post_per_layer_input_norm, projected, residual=hidden)
    return graph.scale(hidden, float(layer.layer_scalar))


def _gemma4_attention(graph: Graph, module: Any, x: Value) -> Value:
    q = graph.norm(module.q_norm, graph.linear(module.q_proj, x))
    q = graph.rope(q, module.head_dim, module.layer_type)
    if module.is_kv_shared_layer:  # It takes those of the latest layer of its type.
        types = module.config.layer_types
        latest = max(index for index in graph.attention_of if types[index] == module.layer_type)
        _, k, v = graph.attention_of[latest].inputs
    else:
        k = graph.linear(module.k_proj, x)
        v = k if module.v_proj is None else graph.linear(module.v_proj, x)
        k = graph.rope(graph.norm(module.k_norm, k), module.head_dim, module.layer_type)
        v = graph.unweighted_norm(module.v_norm, v, like=module.k_norm.weight)
    return graph.attention(module, q, k, v)


def _gemma4_inputs(decoder: Any, ids: Tensor | None, embeddings: Tensor) -> Tensor:
    if not decoder.hidden_size_per_layer_input:
        return embeddings
    by_layer = decoder.project_per_layer_inputs(embeddings, decoder.get_per_layer_inputs(ids, embeddings))
    return torch.cat([embeddings, by_layer.flatten(2)], -1)


class Family(NamedTuple):
    layer: Callable[[Graph, Any, Value], Value]
    norm_offset: float = 0.0  # What its norms add to their weights.
    # The graph's inputs side by side, from the decoder, the ids [B, 1] if known, and their embeddings.
    inputs: Callable[[Any, Tensor | None, Tensor], Tensor] = lambda decoder, ids, embeddings: embeddings


# By the class of the decoder.
FAMILIES = {
    **dict.fromkeys(LLAMA_SHAPED_DECODERS, Family(_llama)),
    "GemmaModel": Family(_llama, norm_offset=1.0),
    "Gemma2Model": Family(_gemma2, norm_offset=1.0),
    "Gemma3TextModel": Family(_gemma3, norm_offset=1.0),
    "Gemma4TextModel": Family(_gemma4, inputs=_gemma4_inputs),
}

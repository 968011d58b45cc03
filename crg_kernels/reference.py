"""The paper's method and our default, in plain PyTorch. The fast path shares no logic with this."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import eager_mask

from crg_kernels.config import CRGConfig
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.caches import CACHE_KEY
from crg_kernels.models.vocabulary import Vocabulary


class Result(NamedTuple):
    sequences: Tensor  # [batch, prompt + step]
    logits: Tensor  # [batch, step, vocabulary], gated
    visual: Tensor  # Δvis, [batch, step, layer, head]
    text: Tensor  # Δtxt
    gates: Tensor  # g_txt


def route_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visual: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """O_vis and O_txt [B, H, 1, D] under one softmax. k and v are [B, Hkv, T, D], and visual is [B, T]."""
    k, v = (
        x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] != q.shape[1] else x for x in (k, v)
    )
    scores = q @ k.transpose(2, 3) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores + mask
    alpha = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(v.dtype)
    visual = visual[:, None, None]
    return (alpha * visual) @ v, (alpha * ~visual) @ v


def _attention(
    visual: Tensor,
    gates: dict[int, Tensor],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    o_vis, o_txt = route_attention(q, k, v, visual[:, -k.shape[2] :], mask, scale, options.get("softcap"))
    if module.layer_idx in gates:
        g_vis, g_txt = gates[module.layer_idx][:, :, None, None].unbind(-1)
        o_vis, o_txt = g_vis * o_vis, g_txt * o_txt
    return (o_vis + o_txt).to(v.dtype).transpose(1, 2).contiguous(), None


AttentionMaskInterface.register("crg_reference", eager_mask)


def choose_gates(visual: list[list[float]], text: list[list[float]], config: CRGConfig) -> list[list[float]]:
    """One sequence's text gates from its effects, all as [layer][head]."""
    gates = [[1.0] * len(layer) for layer in visual]
    conflicts: dict[tuple[str, int], list[tuple[float, int, int]]] = {}
    for layer, heads in enumerate(zip(visual, text, strict=True)):
        for head, (d_vis, d_txt) in enumerate(zip(*heads, strict=True)):
            kind = "conflict_a" if d_vis > 0 > d_txt else "conflict_b" if d_vis < 0 < d_txt else None
            if kind and getattr(config, kind):
                vri = abs(d_vis) / (abs(d_vis) + abs(d_txt) + 1e-8)
                pool = layer if config.scope == "layer" else 0
                conflicts.setdefault((kind, pool), []).append((vri, layer, head))
    for (kind, _), members in conflicts.items():
        g_min, g_max = getattr(config, kind)
        chosen = sorted(members)[: config.max_heads]
        for i, (_, layer, head) in enumerate(chosen):
            share = (
                min(max((i / (len(chosen) - 1)) ** config.gamma, 1e-3), 1 - 1e-3) if len(chosen) > 1 else 0
            )
            gates[layer][head] = g_min + (g_max - g_min) * share
    return gates


def route_contrast(
    logits: Tensor, blind: Tensor, ids: list[int], vocabulary: Vocabulary, config: CRGConfig
) -> Tensor:
    """One sequence's logits after its tokens `ids`, given those with the visual routes off."""
    p, p_blind = logits.double().softmax(-1), blind.double().softmax(-1)
    best, pairs = int(p.argmax()), set(pairwise(ids))
    rivals = (p >= 0.1 * p[best]).nonzero()[:, 0].tolist()
    is_new = vocabulary.opens_content(best) and vocabulary.word(best) not in map(vocabulary.word, ids)
    if len(rivals) == 1 or not is_new:
        return logits

    def loss(token: int) -> float:
        shortfall = config.evidence - float((p[token] / p_blind[token]).log())
        return config.contrast * max(shortfall, 0) if vocabulary.opens_content(token) else 0

    losses = [max(loss(token), loss(best) if (ids[-1], token) in pairs else 0) for token in rivals]
    changed = (p[rivals].log() - p.new_tensor(losses)).log_softmax(0) + p[rivals].sum().log()
    logits = logits.clone()
    logits[rivals] += (changed - p[rivals].log()).to(logits)
    return logits


def _fork(cache: Any) -> Any:
    """A cache that a forward pass may advance. It shares keys and values, which are never changed."""
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in fork.layers:
        for name, value in vars(layer).items():
            prepare = Tensor.detach if name in ("keys", "values") else lambda x: x.detach().clone()
            vars(layer)[name] = tree_map_only(Tensor, prepare, value)
    return fork


def _prefill(model: Any, ids: Tensor, kwargs: dict[str, Any]) -> Any:
    """The ungated cache of all but the prompt's last token."""
    whole = model.config.model_type == "paligemma"  # Its prompt attends in both directions.
    cache = DynamicCache(config=None if whole else model.config.get_text_config(decoder=True))
    if not whole:
        per_token = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")
        ids, kwargs = ids[:, :-1], {k: v[..., :-1] if k in per_token else v for k, v in kwargs.items()}
    model(**model.prepare_inputs_for_generation(ids, is_first_iteration=True, **kwargs, **{CACHE_KEY: cache}))
    if whole:
        cache.crop(-1)
    return cache


@torch.no_grad()
def generate(
    model: Any,
    inputs: Mapping[str, Any],
    config: CRGConfig,
    max_new_tokens: int,
    *,
    processor: Any = None,
    choose: Callable[[Tensor, Tensor], Tensor] = lambda ids, logits: logits.argmax(-1),
    on_token: Callable[[Tensor], Tensor] = lambda token: token,
    return_dict_in_generate: bool = False,
) -> Any:
    """The prompt and its gated continuation as token ids, or a `Result`. Not for use from several threads.

    `choose(ids, logits)` is the decoding rule, greedy by default. `on_token` sees each emitted token
    and returns the one to go on with.
    """
    anatomy = Anatomy(model)
    model, decoder, layers = anatomy.model, anatomy.decoder, anatomy.gated_layers(config)
    kwargs = dict(inputs)
    ids = kwargs.pop("input_ids")
    kwargs.setdefault("attention_mask", torch.ones_like(ids))
    kwargs |= {"position_ids": model._prepare_position_ids_for_generation(ids, kwargs), "use_cache": True}
    kwargs["logits_to_keep"] = 1
    visual = anatomy.is_visual(ids)
    vocabulary = Vocabulary(config, model, processor)
    recurrent = len(anatomy.attention) < len(anatomy.layers)  # Such layers change their states in place.
    eos = model.generation_config.eos_token_id
    eos = ids.new_tensor([] if eos is None else eos).flatten()
    pad = model.generation_config.pad_token_id
    done = torch.zeros_like(visual[:, 0])

    def forward(cache: Any, gates: Tensor) -> Tensor:
        step = model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **kwargs, **{CACHE_KEY: cache}
        )
        by_layer = dict(zip(layers, gates.unbind(1), strict=True))
        AttentionInterface.register("crg_reference", partial(_attention, visual, by_layer))
        return model(**step).logits[:, -1].to(gates.dtype)

    cache = _prefill(model, ids, kwargs)
    steps: list[tuple[Tensor, ...]] = []
    shape = (len(ids), len(layers), anatomy.heads, 2)
    stock, decoder.config._attn_implementation = decoder.config._attn_implementation, "crg_reference"
    try:
        while len(steps) < max_new_tokens and not done.all():
            # Probe with unit gates, and score its proposal.
            gates = torch.ones(
                shape, dtype=torch.promote_types(model.dtype, torch.float32), device=ids.device
            )
            advanced = _fork(cache)
            mutations = torch.autograd.graph.allow_mutation_on_saved_tensors() if recurrent else nullcontext()
            with torch.enable_grad(), mutations:
                logits = forward(advanced, gates.requires_grad_())
                proposal = choose(ids, logits.detach())
                log_p = logits.double().log_softmax(-1)  # In fp32, 1 - p rounds to 0 for a confident token.
                if vocabulary.yes_no and not steps:
                    score = log_p[:, vocabulary.yes_no[0]] - log_p[:, vocabulary.yes_no[1]]
                else:
                    score = log_p.gather(1, proposal[:, None])
                # The gradient of a gate is <G, O> of its route.
                d_vis, d_txt = torch.autograd.grad(score.sum(), gates)[0].unbind(-1)

            gates = torch.ones_like(gates)
            for row, token in enumerate(proposal.tolist()):
                if config.gates_heads and vocabulary.triggers(len(steps), token):
                    chosen = choose_gates(d_vis[row].tolist(), d_txt[row].tolist(), config)
                    gates[row, :, :, 1] = gates.new_tensor(chosen)

            # Emit from a gated forward, and keep the probe's ungated cache.
            if config.contrast:
                logits, blind = logits.detach(), forward(_fork(cache), gates * gates.new_tensor([0, 1]))
                for row in visual.any(1).nonzero()[:, 0].tolist() if len(steps) < 128 else ():
                    logits[row] = route_contrast(
                        logits[row], blind[row], ids[row].tolist(), vocabulary, config
                    )
            else:
                logits = forward(_fork(cache), gates)
            token = on_token(choose(ids, logits))
            if len(eos):
                token = token.masked_fill(done, eos[0] if pad is None else pad)
                done = done | torch.isin(token, eos)
            steps.append((logits, d_vis, d_txt, gates[..., 1]) if return_dict_in_generate else ())
            cache, ids = _fork(advanced), torch.cat([ids, token[:, None]], 1)
            visual = torch.nn.functional.pad(visual, (0, 1))
            kwargs = model._update_model_kwargs_for_generation({}, kwargs)
    finally:
        decoder.config._attn_implementation = stock
    if not return_dict_in_generate:
        return ids
    return Result(ids, *(torch.stack(part, 1) for part in zip(*steps, strict=True)))

"""From logits to the objective's gradient, and from route effects to gates. Nothing here reads a tensor."""

import math

import torch
from torch import Tensor

from crg_kernels.config import CRGConfig

VRI_EPSILON = 1e-8
CLIP_EPSILON = 1e-3
PLAUSIBLE = 0.1  # Route contrast chooses among the tokens with this share of the best one's probability.
_LOSS_SCALE = 64.0  # Keeps an fp16 backward pass clear of both underflow and overflow.


def token_gradient(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of log p(token) with respect to logits [..., V], as (direction, factor [..., 1]).

    The gradient is (1 - p) * (one-hot - softmax over the other tokens). The first term vanishes for
    a near-certain token, so it stays out of the backward pass and multiplies the effects afterwards.
    """
    index = tokens[..., None]
    others = logits.scatter(-1, index, -torch.inf)
    top = others.amax(-1, keepdim=True)
    weights = others.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    doubt = torch.sigmoid(top + total.log() - logits.gather(-1, index))
    return weights.mul_(-_LOSS_SCALE / total).scatter_(-1, index, _LOSS_SCALE), doubt / _LOSS_SCALE


def answer_gradient(logits: Tensor, yes: int, no: int) -> tuple[Tensor, Tensor]:
    """The same for log p(Yes) - log p(No), in which the softmax cancels."""
    direction = torch.zeros_like(logits)
    direction[..., yes].fill_(_LOSS_SCALE)
    direction[..., no].fill_(-_LOSS_SCALE)
    return direction, torch.full_like(logits[..., :1], 1 / _LOSS_SCALE)


def vri(visual: Tensor, text: Tensor) -> Tensor:
    """The vision reliance index of each head."""
    size = visual.abs()
    return size / (size + text.abs() + VRI_EPSILON)


def visual_shares(effects: Tensor) -> Tensor:
    """Each head's |Δvis| over all |Δvis| + |Δtxt| in [..., layer, head, 2]. They sum to the grounding."""
    sizes = effects.abs()
    return sizes[..., 0] / sizes.sum((-3, -2, -1)).clamp(min=1e-30)[..., None, None]


def text_gates(effects: Tensor, config: CRGConfig) -> Tensor:
    """g_txt [..., layer, head] from (Δvis, Δtxt) [..., layer, head, 2]. g_vis is always 1."""
    # Flattened, a stable sort breaks ties by layer and then by head.
    visual, text = (effects.flatten(-3, -2) if config.scope == "range" else effects).unbind(-1)
    order = vri(visual, text).argsort(dim=-1, stable=True)
    visual, text = visual.gather(-1, order), text.gather(-1, order)
    gates = torch.ones_like(text)
    for bounds, helps, hurts in ((config.conflict_a, visual, text), (config.conflict_b, text, visual)):
        if bounds is None:
            continue
        conflict = (helps > 0) & (hurts < 0)
        rank = conflict.cumsum(-1) - 1
        last = rank[..., -1:].clamp(max=config.max_heads - 1)  # n - 1
        # Not `pow`, which rounds the end of a tensor differently from the rest.
        share = (
            (config.gamma * (rank.to(gates.dtype) / last).log()).exp().clamp(CLIP_EPSILON, 1 - CLIP_EPSILON)
        )
        schedule = bounds[0] + (bounds[1] - bounds[0]) * share.masked_fill(last == 0, 0)
        gates = torch.where(conflict & (rank <= last), schedule, gates)
    return torch.empty_like(gates).scatter_(-1, order, gates).view(effects.shape[:-1])


def plausible(scores: Tensor, share: float = PLAUSIBLE) -> Tensor:
    """Which tokens have at least this share of the best one's probability."""
    return scores >= scores.amax(-1, keepdim=True) + math.log(share)


def contrasted(logits: Tensor, blind: Tensor, content: Tensor, repeats: Tensor, config: CRGConfig) -> Tensor:
    """Route contrast on one position's logits [V], given those with the visual routes off.

    `content` and `repeats` mark the tokens that open a content word, and that would repeat a pair of tokens.
    """
    evidence = logits.log_softmax(-1) - blind.log_softmax(-1)
    loss = config.contrast * (config.evidence - evidence).clamp(min=0) * content
    loss = loss.maximum(loss.gather(-1, logits.argmax(-1, keepdim=True)) * repeats)
    others = ~plausible(logits)
    kept = logits.masked_fill(others, -torch.inf)
    return torch.where(others, logits, (kept - loss).log_softmax(-1) + kept.logsumexp(-1, keepdim=True))

"""What route gating and route contrast decide at one position, in plain Python."""

import re
from itertools import pairwise
from typing import Any

from torch import Tensor

from crg_kernels.text.words import FUNCTION_WORDS


def choose_gates(visual: list[list[float]], text: list[list[float]], config: Any) -> list[list[float]]:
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
        n = len(chosen)
        for i, (_, layer, head) in enumerate(chosen):
            share = min(max((i / (n - 1)) ** config.gamma, 1e-3), 1 - 1e-3) if n > 1 else 0
            gates[layer][head] = g_min + (g_max - g_min) * share
    return gates


def is_gated(step: int, proposal: int, config: Any, tokenizer: Any) -> bool:
    """Whether route gating acts on this proposal."""

    def text(token: int) -> str:
        return tokenizer.decode([token], skip_special_tokens=True).strip()

    if config.spare_yes_no and config.objective != "yes_no":
        answers = ["Yes", "No", "YES", "NO"] + (["yes", "no"] if step == 0 else [])
        if text(proposal) in answers:
            return False
    if config.trigger in ("all", "first"):
        return config.trigger == "all" or step == 0
    if config.trigger == "content":
        return text(proposal).isalnum() and text(proposal).lower() not in FUNCTION_WORDS
    forms = [form for word in config.trigger for form in (word, word.lower(), word.capitalize())]
    spellings = [tokenizer.encode(gap + x, add_special_tokens=False) for x in forms for gap in ("", " ")]
    return bool(text(proposal)) and any(ids[:1] == [proposal] for ids in spellings)


def route_contrast(logits: Tensor, blind: Tensor, ids: list[int], config: Any, tokenizer: Any) -> Tensor:
    """One sequence's logits after its tokens `ids`, given those with the visual routes off."""

    def piece(token: int) -> str:
        return re.sub("[Ġ▁]", " ", tokenizer.convert_ids_to_tokens(token) or "")

    def opens_content(token: int) -> bool:
        return bool(re.fullmatch(" [a-z]+", piece(token))) and piece(token)[1:] not in FUNCTION_WORDS

    p, p_blind = logits.double().softmax(-1), blind.double().softmax(-1)
    best, pairs = int(p.argmax()), set(pairwise(ids))
    plausible = (p >= 0.1 * p[best]).nonzero()[:, 0].tolist()
    used = {piece(token).lstrip(" ").lower() for token in ids}
    if len(plausible) == 1 or not opens_content(best) or piece(best)[1:] in used:
        return logits

    def loss(token: int) -> float:
        shortfall = config.evidence - float((p[token] / p_blind[token]).log())
        return config.contrast * max(shortfall, 0) if opens_content(token) else 0

    losses = [max(loss(token), loss(best) if (ids[-1], token) in pairs else 0) for token in plausible]
    changed = (p[plausible].log() - p.new_tensor(losses)).log_softmax(0) + p[plausible].sum().log()
    logits = logits.clone()
    logits[plausible] += (changed - p[plausible].log()).to(logits)
    return logits

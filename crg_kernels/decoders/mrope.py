"""Qwen-VL's M-RoPE positions in a call that continues a cache.

An image shifts the positions after it. `generate` takes that shift from the model, where every
other request overwrites it, so we keep it on the cache instead.
"""

from typing import Any

import torch
from torch import Tensor

from crg_kernels.decoders.caches import length_of, passed_cache


def remember(cache: Any, positions: Tensor | None, mask: Tensor) -> None:
    """`mask` [B, T] marks the prompt's real tokens."""
    if positions is not None and positions.ndim == 3:
        shift = positions[-1, :, : mask.shape[1]].to(mask.device) - _text_positions(mask)
        cache.crg_shift = _extended(shift, length_of(cache))


def later_turn_positions(model: Any, ids: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
    """Positions [4, B, T] for these arguments of `generate`, or None to leave them to it."""
    cache = passed_cache(kwargs)
    past = length_of(cache)
    if not past or ids is None or not hasattr(model.base_model, "get_rope_index"):
        return None
    mask = kwargs["attention_mask"] if kwargs.get("attention_mask") is not None else torch.ones_like(ids)
    types = kwargs.get("mm_token_type_ids")
    grids = [grid for kind in ("image", "video") if (grid := kwargs.get(f"{kind}_grid_thw")) is not None]

    def from_grids(count: int) -> Tensor:
        """The positions that the last `count` tokens would have as a prompt of their own."""
        part = {name: value for name, value in kwargs.items() if value is not cache and name != "input_ids"}
        part |= {
            "attention_mask": mask[:, -count:],
            "mm_token_type_ids": part["mm_token_type_ids"][:, -count:],
        }
        return model._prepare_position_ids_for_generation(ids[:, -count:], part)

    new = mask.shape[1] - past
    if grids and types is not None and types.shape == mask.shape:
        patches = sum(int(grid.prod(-1).sum()) for grid in grids)
        if patches == int(types.count_nonzero()) * model.config.vision_config.spatial_merge_size**2:
            return from_grids(mask.shape[1])  # The grids describe the whole conversation.
    shift = getattr(cache, "crg_shift", None)
    if shift is None or len(shift) != len(ids) or shift.shape[1] < past or new < 1:
        return None
    text = _text_positions(mask)
    positions = torch.stack([text, *[text + _extended(shift[:, :past].to(text.device), past + new)] * 3])
    if grids and types is not None:
        own = from_grids(new)
        positions[1:, :, past:] += own[1:] - own[0]
    return positions


def _text_positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def _extended(shift: Tensor, length: int) -> Tensor:
    return torch.cat([shift, shift[:, -1:].expand(-1, length - shift.shape[1])], 1)

"""Qwen-VL's M-RoPE positions in a call that continues a cache.

An image shifts the positions after it. `generate` takes that shift from the model, where every
other request overwrites it, so we take it from the cache's history instead.
"""

from typing import Any

import torch
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.caches import length_of, passed_cache
from crg_kernels.models.history import recall
from crg_kernels.models.prompt import last_repeated, text_positions


def later_turn_positions(anatomy: Anatomy, kwargs: dict[str, Any]) -> Tensor | None:
    """Positions [4, B, T] for these arguments of `generate`, or None where its own are right."""
    model, cache = anatomy.model, passed_cache(kwargs)
    past = length_of(cache)
    if not past or not hasattr(model.base_model, "get_rope_index"):
        return None
    ids = kwargs["inputs"] if kwargs.get("inputs") is not None else kwargs.get("input_ids")
    tokens = kwargs["inputs_embeds"][..., 0] if ids is None else ids  # [B, T]
    mask = kwargs.get("attention_mask")
    mask = torch.ones_like(tokens, dtype=torch.long) if mask is None else mask
    new = mask.shape[1] - past
    if new < 1:
        return None
    types: Any = kwargs.get("mm_token_type_ids")
    grids = [grid for kind in ("image", "video") if (grid := kwargs.get(f"{kind}_grid_thw")) is not None]
    has_grids = bool(grids) and types is not None and ids is not None

    def from_grids(count: int) -> Tensor:
        """The positions that the last `count` tokens would have as a prompt of their own."""
        part = {name: value for name, value in kwargs.items() if value is not cache and name != "input_ids"}
        part |= {"attention_mask": mask[:, -count:], "mm_token_type_ids": types[:, -count:]}
        return model._prepare_position_ids_for_generation(tokens[:, -count:], part)

    if has_grids and types.shape == mask.shape:
        patches = sum(int(grid.prod(-1).sum()) for grid in grids)
        if patches == int(types.count_nonzero()) * model.config.vision_config.spatial_merge_size**2:
            return from_grids(mask.shape[1])  # The grids describe the whole conversation.
    text, known = text_positions(mask), recall(cache)
    if known is not None and known.shift is not None and len(known.shift) == len(text):
        shift = last_repeated(known.shift.to(text.device), past + new)
    elif ids is not None and ids.shape == mask.shape and not anatomy.is_visual(ids[:, :past]).any():
        shift = torch.zeros_like(text)
    else:
        raise InputError(
            "This cache does not come from a gated generate with this batch, so how its images moved the "
            "positions is unknown. Pass the whole conversation's input_ids, mm_token_type_ids and "
            "image_grid_thw, or position_ids."
        )
    shifted = text + shift
    positions = torch.stack([text, shifted, shifted, shifted])  # The text's, then time, height and width.
    if has_grids:
        own = from_grids(new)
        positions[1:, :, past:] += own[1:] - own[0]
    return positions

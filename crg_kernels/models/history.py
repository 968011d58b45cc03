"""What a later turn needs to know of a cache's positions, and may not be told again.

It is kept on the cache, beside a sample of its keys. Those tie it to the rows, which the user may
crop, reorder, select from or refill.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.models.caches import layers_with_keys, length_of, stored


class History(NamedTuple):
    visual: Tensor  # [B, T] bool
    shift: Tensor | None = None  # [B, T]: how far images have moved each M-RoPE position.


def remember(cache: Any, history: History) -> None:
    """`history` must cover all of the cache."""
    cache.crg_history = (*history, _key_sample(cache).clone())  # Plain tensors, so it loads without us.


def recall(cache: Any) -> History | None:
    """The history of the cache as it now is, if that is known."""
    length, kept = length_of(cache), getattr(cache, "crg_history", None)
    if kept is None or not 0 < length <= kept[0].shape[1]:
        return None
    visual, shift, then = kept
    then = then[:, : max(then.shape[1] - (visual.shape[1] - length), 0)]  # Less what has been cropped.
    now = _key_sample(cache).to(then)
    if not (count := min(now.shape[1], then.shape[1])):
        return None
    found, rows = (now[:, None, -count:] == then[:, -count:]).all(-1).max(-1)
    if not found.all():
        return None
    rows = rows.to(visual.device)
    return History(visual[rows, :length], None if shift is None else shift[rows, :length])


def with_history(visual: Tensor, cache: Any, length: int) -> Tensor:
    """Extend the visual mask of the last positions to all `length`."""
    missing = length - visual.shape[1]
    if missing == 0:
        return visual
    known = recall(cache)
    if known is None or not 0 < missing <= known.visual.shape[1]:
        raise InputError(
            f"The sequence has {length} positions, but which are visual is known for {visual.shape[1]}. "
            "Pass the input_ids of the whole conversation, or a visual_mask= that covers it."
        )
    return torch.cat([known.visual[:, :missing].to(visual.device), visual], 1)


def _key_sample(cache: Any) -> Tensor:
    """[B, stored positions], from the top layer, whose keys depend on everything before them."""
    index = layers_with_keys(cache)[-1]
    length = length_of(cache)
    return stored(cache, index, length, length)[0][:, 0, :, 0].detach()

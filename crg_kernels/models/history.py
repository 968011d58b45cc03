"""What a later turn needs to know of a cache's positions, and may not be told again.

It is kept on the cache, beside a sample of its keys. Those tie it to the rows, which the user may
crop, reorder, select from or refill.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crg_kernels.errors import InputError
from crg_kernels.models.caches import layers_with_keys, length_of, stored

UNKNOWN = -1  # In place of a token that was given as an embedding.


class History(NamedTuple):
    """Each is [B, T]."""

    visual: Tensor
    tokens: Tensor | None = None
    shift: Tensor | None = None  # How far images have moved each M-RoPE position.


def remember(cache: Any, history: History, second_cache: Any = None) -> None:
    """`history` must cover all of the cache. `second_cache` is that of a method's second prompt."""
    cache.crg_history = tuple(history)  # Plain tensors, so that it loads without us.
    cache.crg_key_sample = _key_sample(cache).clone()
    cache.crg_second_cache = second_cache


def recall(cache: Any) -> History | None:
    """The history of the cache as it now is, if that is known."""
    rows = _remembered_rows(cache)
    if rows is None:
        return None
    length = length_of(cache)
    return History._make(None if x is None else x[rows.to(x.device), :length] for x in cache.crg_history)


def recall_second_cache(cache: Any) -> Any:
    """That of the second prompt, cropped and reordered as the user has done with this one."""
    rows = _remembered_rows(cache)
    if rows is None or cache.crg_second_cache is None:
        raise InputError(
            "This method decodes a second prompt alongside, which the cache knows nothing of. "
            "Run the earlier turns by the same method, or pass the whole conversation and no cache."
        )
    second = cache.crg_second_cache
    if cropped := length_of(second) - length_of(cache):
        second.crop(-cropped)
    second.reorder_cache(rows)
    return second


def _remembered_rows(cache: Any) -> Tensor | None:
    """For each of the cache's rows, the one that it was when its history was written."""
    if not hasattr(cache, "crg_history") or not length_of(cache):
        return None
    cropped = History(*cache.crg_history).visual.shape[1] - length_of(cache)
    remembered = cache.crg_key_sample
    remembered = remembered[:, : max(remembered.shape[1] - cropped, 0)]
    present = _key_sample(cache).to(remembered)
    overlap = min(present.shape[1], remembered.shape[1])
    if cropped < 0 or not overlap:
        return None
    matches = (present[:, None, -overlap:] == remembered[:, -overlap:]).all(-1)
    found, rows = matches.max(-1)
    return rows if found.all() else None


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


def with_earlier_tokens(tokens: Tensor, cache: Any, length: int) -> Tensor:
    """Extend the last positions' tokens to all `length`, as far as the cache knows the others."""
    tokens = F.pad(tokens, (length - tokens.shape[1], 0), value=UNKNOWN)
    known = recall(cache)
    if known is None or known.tokens is None:
        return tokens
    earlier = F.pad(known.tokens.to(tokens.device), (0, length - known.tokens.shape[1]), value=UNKNOWN)
    return torch.where(tokens == UNKNOWN, earlier, tokens)


def _key_sample(cache: Any) -> Tensor:
    """[B, stored positions], from the top layer, whose keys depend on everything before them."""
    index = layers_with_keys(cache)[-1]
    length = length_of(cache)
    return stored(cache, index, length, length)[0][:, 0, :, 0].detach()

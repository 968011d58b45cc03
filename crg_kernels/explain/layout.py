"""Where in the photo each visual key comes from."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_FINEST = 48  # Cells along a side of a map.
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the photo.
WHOLE: Box = (0, 0, 1, 1)


class Layout(NamedTuple):
    """Each view is a grid [rows, columns] of indices among the visual keys. All cover the same box."""

    views: list[Tensor]
    box: Box = WHOLE

    def spread(self, values: Tensor) -> Tensor:
        """[T, visual keys] as maps [T, rows, columns] with the same sums."""
        size = [min(side, _FINEST) for side in max(self.views, key=Tensor.numel).shape]
        maps = (F.adaptive_avg_pool2d(values[:, view], size) * view.numel() for view in self.views)  # type: ignore[arg-type]
        return torch.stack(list(maps)).sum(0) / math.prod(size)


class _Prompt(NamedTuple):
    keys: int
    inputs: Mapping[str, Any]
    processor: Any
    size: tuple[int, int]  # The photo's width and height.


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count


def _square(count: int, start: int = 0) -> Tensor:
    return torch.arange(start, start + count).view(math.isqrt(count), -1)


def _stretched(prompt: _Prompt) -> Layout | None:
    return Layout([_square(prompt.keys)]) if _is_square(prompt.keys) else None


def _cropped(prompt: _Prompt) -> Layout | None:
    """CLIP keeps the middle square, unless the photo is first padded to one."""
    if not _is_square(prompt.keys) or "image_sizes" in prompt.inputs:  # As with a LLaVA on Pixtral's tower.
        return None
    images = prompt.processor.image_processor
    side = (max if getattr(images, "do_pad", False) else min)(prompt.size)
    if not dict(getattr(images, "size", None) or {}).get("shortest_edge"):
        return _stretched(prompt)
    across, down = (side / length / 2 for length in prompt.size)
    return Layout([_square(prompt.keys)], (0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down))


def _tiled(prompt: _Prompt) -> Layout | None:
    """The tiles row by row, and then the whole photo."""
    text = prompt.processor.tokenizer.decode(prompt.inputs["input_ids"][0])
    tile_keys = getattr(prompt.processor, "image_seq_len", None)
    if not tile_keys or not _is_square(tile_keys):
        return None
    views = [_square(tile_keys, prompt.keys - tile_keys)]
    if tiles := prompt.keys // tile_keys - 1:
        rows = max(map(int, re.findall(r"<row_(\d+)_col_1>", text)), default=0)
        if not rows or tiles % rows:  # The tokenizer lacks the tiles' marks.
            return None
        side = math.isqrt(tile_keys)
        by_tile = torch.arange(tiles * tile_keys).view(rows, -1, side, side)
        views.append(by_tile.transpose(1, 2).reshape(rows * side, -1))
    return Layout(views)


def _merged(prompt: _Prompt) -> Layout:
    rows = int(prompt.inputs["image_grid_thw"][0, 1]) // prompt.processor.image_processor.merge_size
    return Layout([torch.arange(prompt.keys).view(rows, -1)])


_FAMILIES: dict[str, Callable[[_Prompt], Layout | None]] = {
    "llava": _cropped,
    **dict.fromkeys(("idefics3", "smolvlm"), _tiled),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _merged),
    "paligemma": _stretched,
}


def layout_of(
    model_type: str, keys: int, inputs: Mapping[str, Any], processor: Any, size: tuple[int, int]
) -> Layout | None:
    """For a prompt with one photo. None if we do not know how the model cuts it up."""
    family = _FAMILIES.get(model_type)
    return family(_Prompt(keys, inputs, processor, size)) if family else None

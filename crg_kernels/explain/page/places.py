"""Says where in the photo a token's visual effect came from."""

import torch
from torch import Tensor

from crg_kernels.explain.layout import Box

_ROWS, _COLUMNS = ("top", "middle", "bottom"), ("left", "centre", "right")


def place(sources: Tensor, box: Box) -> str:
    """For a map [row, column] of `box`. It names a ninth or a third of the photo only if that holds most."""
    left, top, right, bottom = box
    positive = sources.double().clamp(min=0)
    ninths = _in_thirds(len(sources), top, bottom).T @ positive @ _in_thirds(sources.shape[1], left, right)
    if not ninths.any():
        return "No part of the photo spoke for it."
    ninths /= positive.sum()
    shares = {
        f"{row} {column}": ninths[down, across]
        for down, row in enumerate(_ROWS)
        for across, column in enumerate(_COLUMNS)
    }
    if max(shares.values()) <= 0.5:
        thirds = zip((*_ROWS, *_COLUMNS), (*ninths.sum(1), *ninths.sum(0)), strict=True)
        shares = {f"{name} third": share for name, share in thirds}
    name = max(shares, key=lambda name: float(shares[name]))
    if shares[name] <= 0.5:
        return "What spoke for it is spread over the photo."
    return f"Most of what spoke for it, {shares[name]:.0%}, came from the {name} of the photo."


def _in_thirds(cells: int, start: float, end: float) -> Tensor:
    """[cell, third]: how much of each cell along a side lies in each third of the photo."""
    edges = torch.linspace(start, end, cells + 1, dtype=torch.float64)[:, None]
    thirds = torch.linspace(0, 1, 4, dtype=torch.float64)
    overlap = edges[1:].minimum(thirds[1:]) - edges[:-1].maximum(thirds[:-1])
    return overlap.clamp(min=0) / edges.diff(dim=0)

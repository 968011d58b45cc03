"""Numbers from the host, sent so that it need not wait for the device's queue to empty."""

from collections.abc import Sequence

import torch
from torch import Tensor

RowIndex = slice | Tensor


def on_host(numbers: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


def sent(numbers: Sequence[int], device: torch.device) -> Tensor:
    return on_host(numbers).to(device, non_blocking=device.type == "cuda")


def token_table(rows: Sequence[Sequence[int]]) -> Tensor:
    """[row, n] on the host, where repeats of its first token fill a row. So that shapes are few, n is 4^k."""
    width = 4
    while width < max(map(len, rows)):
        width *= 4
    return on_host([[*row, *[row[0]] * (width - len(row))] for row in rows])


def row_index(rows: Sequence[int], device: torch.device) -> RowIndex:
    """A slice if the rows are consecutive, as that needs no copy and no transfer."""
    consecutive = range(rows[0], rows[0] + len(rows))
    return (
        slice(consecutive.start, consecutive.stop) if list(rows) == list(consecutive) else sent(rows, device)
    )

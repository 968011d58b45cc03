"""Numbers from the host, sent so that it need not wait for the device's queue to empty."""

from collections.abc import Sequence

import torch
from torch import Tensor

RowIndex = slice | Tensor


def sent(numbers: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu").to(
        device, non_blocking=device.type == "cuda"
    )


def row_index(rows: Sequence[int], device: torch.device) -> RowIndex:
    """A slice if the rows are consecutive, as that needs no copy and no transfer."""
    consecutive = range(rows[0], rows[0] + len(rows))
    return (
        slice(consecutive.start, consecutive.stop) if list(rows) == list(consecutive) else sent(rows, device)
    )

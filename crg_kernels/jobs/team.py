"""The processes that torchrun or accelerate launch has started for one job."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from crg_kernels.errors import CRGError

T = TypeVar("T")


class Team:
    def __init__(self) -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", 1)), 0
        if self.size > 1:
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=timedelta(days=7))  # Shares end far apart.
            self.rank = distributed.get_rank()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], T]) -> T:
        """Do the work in one process. All get its result, or its error."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        try:
            box[0] = work() if self.leads else None
        except CRGError as error:
            box[0] = error
        distributed.broadcast_object_list(box)
        if isinstance(box[0], CRGError):
            raise box[0]
        return box[0]

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

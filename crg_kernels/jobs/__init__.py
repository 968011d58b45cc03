"""Many requests at once, with the work on each image shared between them."""

from crg_kernels.jobs.answering import answer
from crg_kernels.jobs.requests import Request

__all__ = ["Request", "answer"]

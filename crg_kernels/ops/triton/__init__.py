"""The Triton backend."""

from crg_kernels.ops.triton.backend import TritonKernels
from crg_kernels.ops.triton.primitives import INTERPRETED

__all__ = ["INTERPRETED", "TritonKernels"]

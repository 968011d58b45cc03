"""The fused decoder for Llama-shaped blocks."""

from crg_kernels.runtime.fused.decoder import FusedDecoder
from crg_kernels.runtime.fused.stack import NotFusable, Stack
from crg_kernels.runtime.fused.workspace import Pool

__all__ = ["FusedDecoder", "NotFusable", "Pool", "Stack"]

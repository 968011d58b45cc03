"""The fused decoder, which runs a graph of operations on our kernels in place of the model's modules."""

from crg_kernels.runtime.fused.decoder import FusedDecoder
from crg_kernels.runtime.fused.pool import Pool
from crg_kernels.runtime.fused.provenance import NotFusable
from crg_kernels.runtime.fused.stack import Stack

__all__ = ["FusedDecoder", "NotFusable", "Pool", "Stack"]

"""Forward and backward passes over a KV cache: on the model's own modules, or as fused kernels."""

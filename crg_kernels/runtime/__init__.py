"""Probe, effects and gated forward over a KV cache: on the model's own modules, or as a fused step."""

"""Measuring gated decoding."""

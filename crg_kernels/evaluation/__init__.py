"""Hallucination benchmarks, baselines, controls and tuning. It needs the [eval] extra."""

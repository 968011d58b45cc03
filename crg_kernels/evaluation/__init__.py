"""Hallucination benchmarks, controls, tuning and calibration. Most of it needs the [eval] extra."""

from crg_kernels.evaluation.calibrating import calibrate
from crg_kernels.evaluation.comparison import evaluate, score
from crg_kernels.evaluation.tuning import tune

__all__ = ["calibrate", "evaluate", "score", "tune"]

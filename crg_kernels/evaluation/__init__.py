"""Hallucination benchmarks, controls, tuning and calibration. Most of it needs the [eval] extra."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Causal Route Gating for vision-language models in transformers.

The public names are listed in __init__.pyi. Each is imported on first use, since most of them need torch.
"""

import lazy_loader

from crg_kernels.registration import register_attention

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
register_attention()

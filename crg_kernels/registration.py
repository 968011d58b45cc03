"""Makes attn_implementation="crg" valid after `import crg_kernels`, which does not import transformers.

transformers may be imported halfway through one of our own modules, where importing hf/attention.py would be
circular. So these functions forward to that module, which registers its own in their place once it loads.
"""

from typing import Any

from wrapt import register_post_import_hook

_NAME = "crg"


def register_attention() -> None:
    """Now if transformers' models are already imported, and otherwise as soon as they are."""
    register_post_import_hook(
        lambda module: module.AttentionInterface.register(_NAME, _forward_attention),
        "transformers.modeling_utils",
    )
    register_post_import_hook(
        lambda module: module.AttentionMaskInterface.register(_NAME, _forward_mask),
        "transformers.masking_utils",
    )


def _forward_attention(*args: Any, **options: Any) -> Any:
    from crg_kernels.hf.attention import RouteAttention

    return RouteAttention()(*args, **options)


def _forward_mask(*args: Any, **options: Any) -> Any:
    from crg_kernels.hf.attention import _mask

    return _mask(*args, **options)

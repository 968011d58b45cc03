"""The attention function that transformers knows as "crg"."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from crg_kernels.errors import CRGWarning
from crg_kernels.runtime import routing


class RouteAttention:
    """Attention split into a visual and a text route, under the gates that `enable` or `gated` sets.

    With no gates it is the attention that the model had before, or SDPA if it was loaded with "crg".
    """

    _warned = WeakIdKeyDictionary()

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        handler = routing.handler_of(module)
        if handler is None:
            if query.shape[2] == 1 < key.shape[2] and not getattr(module.config, "pinned", False):
                self._warn_once(stock_config(module))
        elif handler.attends:
            return handler.attend(module, query, key, value, attention_mask, **options), None
        return ordinary_attention(module)(module, query, key, value, attention_mask, **options)

    def _warn_once(self, config: Any) -> None:
        if config not in self._warned:
            self._warned[config] = True
            warnings.warn(
                'The model is decoding on the "crg" attention with no gates, which is ordinary attention. '
                "Call crg.enable(model) to gate it. Gates from crg.gated hold only in their own thread.",
                CRGWarning,
                stacklevel=2,
            )


def stock_config(module: Any) -> Any:
    return module.config.stock if isinstance(module.config, routing.RoutedConfig) else module.config


def ordinary_attention(module: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
    config = stock_config(module)
    name = config._attn_implementation
    if name == routing.NAME:
        name = _stand_in(config)
    if name in (None, "eager"):  # Each model's file has its own.
        return sys.modules[type(module).__module__].eager_attention_forward
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, None)


def _stand_in(config: Any) -> str:
    return "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"


def _mask(*args: Any, **options: Any) -> Any:
    return (eager_mask if _stand_in(options.get("config")) == "eager" else sdpa_mask)(*args, **options)


AttentionInterface.register(routing.NAME, RouteAttention())
AttentionMaskInterface.register(routing.NAME, _mask)  # Without one, attention would get no mask at all.

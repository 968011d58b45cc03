"""Turning gating on and off."""

from collections.abc import Callable
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.decoders import engine, routing
from crg_kernels.decoders.anatomy import Anatomy, unwrap
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.integration.generate import Gating, gated_generate, is_gated
from crg_kernels.vocabulary import Vocabulary

_ATTRIBUTE = "_crg_gating"  # An enabled model's `Gating`. Being on the model, it follows a deep copy.


class Enabled:
    """The result of `enable`. As a context manager, it puts back what was there before."""

    def __init__(self, model: Any, config: CRGConfig, before: Gating | None) -> None:
        self.model, self.config, self._before = model, config, before

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is None:
            disable(self.model)
        else:
            _install(self.model, self._before)


def enable(model: Any, processor: Any = None, config: CRGConfig | None = None, **settings: Any) -> Enabled:
    """Gate this model instance's `generate`, with the fields of `CRGConfig` as `settings`.

    Calling it again replaces the settings. If it raises, the model is as it was.
    """
    if isinstance(processor, CRGConfig):
        processor, config = None, processor
    if not isinstance(config, CRGConfig | None):
        raise InputError(
            f"config must be a CRGConfig, not {type(config).__name__}. Pass settings as keywords."
        )
    config = (config or CRGConfig()).replace(**settings)
    anatomy = Anatomy(model)
    model = anatomy.model
    anatomy.gated_layers(config)
    gating, before = Gating(config, Vocabulary(config, model, processor)), vars(model).get(_ATTRIBUTE)
    engine.engine_of(model).fused(anatomy, config)
    _install(model, gating)
    return Enabled(model, config, before)


def disable(model: Any) -> None:
    """Leave the model as it was before `enable`, and free our buffers."""
    model = unwrap(model)
    state = vars(model)
    if _ATTRIBUTE in state:
        with routing.swapped(Anatomy(model), pin=False):
            del state[_ATTRIBUTE], state["init_continuous_batching"]
            if isinstance(state.get("generate"), _Generate) and (replaced := state.pop("generate").replaced):
                model.generate = replaced
    engine.release(model)


def config_of(model: Any) -> CRGConfig | None:
    """The settings with which the model is enabled, if it is."""
    gating = vars(unwrap(model)).get(_ATTRIBUTE)
    return gating and gating.config


def custom_generate(**settings: Any) -> Callable[..., Any]:
    """A `generate` for a model folder's custom_generate/generate.py, which servers load with the model."""
    config = CRGConfig().replace(**settings)

    def generate(*args: Any, model: Any = None, **kwargs: Any) -> Any:
        if model is None:
            raise InputError("crg.custom_generate is for a model folder. On a loaded model, call crg.enable.")
        return gated_generate(model, Gating(config, Vocabulary(config, model)), args, kwargs)

    return generate


class _Generate:
    """Stands in for `model.generate`. Others may wrap or keep it, so it follows the model's present state."""

    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gating = vars(self.model).get(_ATTRIBUTE)
        if gating is None or is_gated(kwargs):
            return (self.replaced or type(self.model).generate.__get__(self.model))(*args, **kwargs)
        return gated_generate(self.model, gating, args, kwargs, self.replaced)


def _install(model: Any, gating: Gating) -> None:
    with routing.swapped(Anatomy(model), pin=True):
        if not isinstance(model.generate, _Generate):
            model.generate = _Generate(model)
        vars(model).update({_ATTRIBUTE: gating, "init_continuous_batching": _refuse_continuous_batching})


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise UnsupportedError(
        "CRG does not support continuous batching. Use generate, or call crg.disable(model)."
    )

"""Turning gating on and off."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.decoding.plan import Plan
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.hf.generate import Gating, gated_generate, is_gated
from crg_kernels.models.anatomy import Anatomy, unwrap
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.runtime import engine, routing

_ATTRIBUTE = "_crg_gating"  # An enabled model's `Gating`. Being on the model, it follows a deep copy.
_OWN_GENERATE = "_crg_own_generate"  # A `generate` that the instance had before it was enabled.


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
    """Gate this model instance's `generate`, with `method=` and its settings, or a `CRGConfig`.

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
    vocabulary = Vocabulary(model, processor)
    spec = Plan(anatomy, config, vocabulary).spec
    config.method.prepare(vocabulary)
    engine.engine_of(model).choose(anatomy, spec)
    before = vars(model).get(_ATTRIBUTE)
    _install(model, Gating(config, vocabulary))
    return Enabled(model, config, before)


def disable(model: Any) -> None:
    """Leave the model as it was before `enable`, and free our buffers."""
    model = unwrap(model)
    state = vars(model)
    if _ATTRIBUTE in state:
        with routing.swapped(Anatomy(model), pin=False):
            del state[_ATTRIBUTE]
            if "stock_class" in vars(type(model)):  # Otherwise another library has since derived from ours.
                model.__class__ = model.stock_class
                if _OWN_GENERATE in state:
                    state.setdefault("generate", state.pop(_OWN_GENERATE))
    engine.release(model)


def config_of(model: Any) -> CRGConfig | None:
    """The settings with which the model is enabled, if it is."""
    gating = vars(unwrap(model)).get(_ATTRIBUTE)
    return gating and gating.config


def config_for(model: Any, given: CRGConfig | None) -> CRGConfig:
    """The one given, or else the one in force, or else the default."""
    return given or config_of(model) or CRGConfig()


def custom_generate(**settings: Any) -> Callable[..., Any]:
    """A `generate` for a model folder's custom_generate/generate.py, which servers load with the model."""
    config = CRGConfig().replace(**settings)

    def generate(*args: Any, model: Any = None, **kwargs: Any) -> Any:
        if model is None:
            raise InputError("crg.custom_generate is for a model folder. On a loaded model, call crg.enable.")
        return gated_generate(model, Gating(config, Vocabulary(model)), args, kwargs)

    return generate


class _GatedGenerate:
    """An enabled model's `generate`. On the instance, it would make a reference cycle."""

    def __get__(self, model: Any, enabled_class: Any) -> Callable[..., Any]:
        stock = enabled_class.stock_class.generate
        if model is None:
            return stock
        return partial(_generate, model, vars(model).get(_OWN_GENERATE) or stock.__get__(model))


def _generate(model: Any, ungated: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Others may wrap or keep this, so it follows the model's present state."""
    gating = vars(model).get(_ATTRIBUTE)
    if gating is None or is_gated(kwargs):
        return ungated(*args, **kwargs)
    return gated_generate(model, gating, args, kwargs, ungated)


class _EnabledModel:
    """Goes before the class of an enabled model."""

    stock_class: type
    generate = _GatedGenerate()

    def init_continuous_batching(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError(
            "CRG does not support continuous batching. Use generate, or call crg.disable(model)."
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_enabled_model, (self.stock_class,), self.__getstate__()


@cache
def _enabled_class(stock: type) -> type:
    """It keeps the stock class's names, by which transformers looks models up and saves them."""
    fields = {"stock_class": stock, "__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (_EnabledModel, stock), fields)


def _blank_enabled_model(stock: type) -> Any:
    return object.__new__(_enabled_class(stock))


def _install(model: Any, gating: Gating) -> None:
    state = vars(model)
    with routing.swapped(Anatomy(model), pin=True):
        if not isinstance(model, _EnabledModel):
            if "generate" in state:
                state[_OWN_GENERATE] = state.pop("generate")
            model.__class__ = _enabled_class(model.__class__)
        state[_ATTRIBUTE] = gating

"""Turning gating on and off."""

from collections.abc import Callable
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.decoders import engine, routing
from crg_kernels.decoders.anatomy import Anatomy, unwrap
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.integration.generate import GatedGenerate
from crg_kernels.vocabulary import Vocabulary


class Enabled:
    """The result of `enable`. As a context manager, it puts back what was there before."""

    def __init__(self, model: Any, config: CRGConfig, before: GatedGenerate | None) -> None:
        self.model, self.config, self._before = model, config, before

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is None:
            disable(self.model)
        else:
            _install(self._before)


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
    vocabulary = Vocabulary(config, model, processor)
    engine.engine_of(model).fused(anatomy, config)
    before = _gated_generate(model)
    _install(
        GatedGenerate(model, config, vocabulary, before.replaced if before else vars(model).get("generate"))
    )
    return Enabled(model, config, before)


def disable(model: Any) -> None:
    """Leave the model as it was before `enable`, and free our buffers."""
    model = unwrap(model)
    if (gated := _gated_generate(model)) is not None:
        with routing.swapped(Anatomy(model), pin=False):
            del model.init_continuous_batching
            if gated.replaced is None:
                del model.generate
            else:
                model.generate = gated.replaced
    engine.release(model)


def config_of(model: Any) -> CRGConfig | None:
    """The settings with which the model is enabled, if it is."""
    gated = _gated_generate(unwrap(model))
    return gated.config if gated else None


def custom_generate(**settings: Any) -> Callable[..., Any]:
    """A `generate` for a model folder's custom_generate/generate.py, which servers load with the model."""
    config = CRGConfig().replace(**settings)
    vocabularies: dict[str, Vocabulary] = {}

    def generate(*args: Any, model: Any, **kwargs: Any) -> Any:
        if model.name_or_path not in vocabularies:
            vocabularies[model.name_or_path] = Vocabulary(config, model)
        return GatedGenerate(model, config, vocabularies[model.name_or_path])(*args, **kwargs)

    return generate


def _gated_generate(model: Any) -> GatedGenerate | None:
    generate = vars(model).get("generate")
    return generate if isinstance(generate, GatedGenerate) else None


def _install(gated: GatedGenerate) -> None:
    with routing.swapped(Anatomy(gated.model), pin=True):
        gated.model.generate, gated.model.init_continuous_batching = gated, _refuse_continuous_batching


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise UnsupportedError(
        "CRG does not support continuous batching. Use generate, or call crg.disable(model)."
    )

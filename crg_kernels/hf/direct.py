"""A decoder on given inputs, for callers that choose the tokens themselves."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from crg_kernels.config import CRGConfig
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prompt import Prompt, prepared
from crg_kernels.runtime import routing
from crg_kernels.runtime.engine import engine_of
from crg_kernels.runtime.interface import Decoder, Needs


@contextmanager
def decoding(
    anatomy: Anatomy, config: CRGConfig, inputs: Mapping[str, Any], needs: Needs
) -> Iterator[Decoder]:
    """`config` chooses the backend and the kind of decoder."""
    engine = engine_of(anatomy.model)
    pool = engine.fused(anatomy, config)
    with torch.no_grad(), routing.swapped(anatomy), routing.handling(anatomy, routing.Handler()):
        ids, kwargs = prepared(anatomy.model, inputs)
        prompt = Prompt(anatomy, ids, kwargs, kwargs.pop("visual_mask", None))
        with engine.decoder(anatomy, pool, prompt, needs) as decoder:
            yield decoder

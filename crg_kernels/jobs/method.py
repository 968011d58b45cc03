"""A way of answering requests. Every one runs in the same decoding loop."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from crg_kernels.config import CRGConfig
from crg_kernels.decoding.variant import Variant
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prefill import Prefilled, Prefiller

RequestId = str | int | float


class Request(NamedTuple):
    id: RequestId
    images: tuple[Path, ...]
    prompt: str
    max_new_tokens: int
    question: bool = False  # Whether it asks for Yes or No.

    def fields(self) -> dict[str, Any]:
        """What each of its records says of it."""
        return {"id": self.id, "images": [str(path) for path in self.images], "prompt": self.prompt}


@dataclass(frozen=True)
class Method:
    """Greedy decoding under `config`. A subclass overrides what it does differently."""

    config: CRGConfig
    seed: int = 0
    rival: ClassVar[str] = ""  # Names a second prompt that is decoded alongside, if there is one.

    def config_for(self, question: bool) -> CRGConfig:
        """The paper scores a question by log p(Yes) - log p(No)."""
        return self.config.replace(objective="yes_no") if question and self.config.preset else self.config

    def variant(self, anatomy: Anatomy, requests: Sequence[Request]) -> Variant:
        return Variant()

    def prefill_rival(
        self, prefiller: Prefiller, images: Sequence[Image], prompts: Sequence[str], max_new_tokens: int
    ) -> list[Prefilled]:
        raise NotImplementedError

    def contrast(self, own: Tensor, rival: Tensor) -> Tensor:
        """The scores to decode, from both prompts' log-probabilities [B, V]."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """All that decides its answers."""
        fields = asdict(self)
        config = fields.pop("config")
        del config["lookahead"]
        return {"kind": type(self).__name__} | fields | config

    def generator(self, *key: object) -> torch.Generator:
        """Random numbers that depend on the seed and the key alone, and so not on batches or resuming."""
        digest = hashlib.sha256(repr((self.seed, *key)).encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:7]))

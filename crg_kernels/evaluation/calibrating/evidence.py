"""Each caption's new words, with what the model's heads did there and what the labels say."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from crg_kernels.config import CRGConfig
from crg_kernels.evaluation.benchmarks.base import Item
from crg_kernels.evaluation.benchmarks.chair import Chair
from crg_kernels.explain.calibration import embedded
from crg_kernels.explain.forcing import force
from crg_kernels.explain.words import Word, find_words, pieces_of
from crg_kernels.inputs.chat import Chat
from crg_kernels.inputs.images import load_image
from crg_kernels.jobs.method import Request
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.features import Features
from crg_kernels.models.vocabulary import answer_tokens


class Witness:
    def __init__(self, chat: Chat, config: CRGConfig, chair: Chair, features: Path | None) -> None:
        self._chat, self._config, self._chair = chat, config, chair
        self._anatomy = Anatomy(chat.model)
        self._features = Features(self._anatomy, features)

    def rows(self, item: Item, request: Request, caption: str) -> Iterator[dict[str, Any]]:
        """A row for each new word, and for each object's first mention, when the request's photo is shown."""
        tokenizer, tokens = self._chat.processor.tokenizer, answer_tokens(self._chat.processor, caption)
        if not caption.strip():
            return
        inputs = self._chat.inputs(list(map(load_image, request.images)), request.prompt, len(tokens))
        pieces = pieces_of(tokenizer, tokens)
        words = list(find_words(tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True), pieces))
        firsts = {x.name: x.start for x in reversed(self._chair.synonyms.mentions("".join(pieces)))}
        named: dict[Word, str] = {
            x: name for name, at in firsts.items() for x in words if x.start <= at < x.end
        }
        if not (words := [word for word in words if word.new or word in named]):
            return
        positions = sorted({word.tokens[0] for word in words})
        with self._features.remembering():
            found = force(self._anatomy, self._config, inputs, tokens, positions, attention=True)
        self._features.forget()
        for word in words:
            at = positions.index(word.tokens[0])
            yield {
                "image": item.image,
                "start": word.start,
                "new": word.new,
                "thing": word in named,
                "invented": word in named and named[word] not in self._chair.objects(item),
                "shares": found.shares[at].float().numpy(),
                "embedding": embedded(self._chat.model, [tokens[word.tokens[0]]])[0].numpy(),
                "grounding": float(found.shares[at].sum()),
                "probability": float(found.chance[at]),
                "position": word.tokens[0],
                "var": float(np.mean(found.attention[at].numpy())),
            }

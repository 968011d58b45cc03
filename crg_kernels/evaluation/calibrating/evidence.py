"""Each caption's new words, with what the model's heads did there and what the labels say."""

from collections.abc import Iterator
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.evaluation.benchmarks.base import Item
from crg_kernels.explain.calibration import embedded
from crg_kernels.explain.forcing import force
from crg_kernels.explain.words import Word, find_words, pieces_of
from crg_kernels.inputs.images import load_image
from crg_kernels.jobs.requests import Request
from crg_kernels.models.prefill import Prefiller
from crg_kernels.models.vocabulary import answer_tokens


def word_rows(
    prefiller: Prefiller, config: CRGConfig, chair: Any, item: Item, request: Request, caption: str
) -> Iterator[dict[str, Any]]:
    """A row for each new word, and for each object's first mention, when the request's photo is shown."""
    if not caption.strip():
        return
    chat = prefiller.chat
    tokenizer, tokens = chat.processor.tokenizer, answer_tokens(chat.processor, caption)
    inputs = chat.inputs(list(map(load_image, request.images)), request.prompt, len(tokens))
    pieces = pieces_of(tokenizer, tokens)
    words = list(find_words(tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True), pieces))
    firsts = {x.name: x.start for x in reversed(chair.synonyms.mentions("".join(pieces)))}
    named: dict[Word, str] = {x: name for name, at in firsts.items() for x in words if x.start <= at < x.end}
    if not (words := [word for word in words if word.new or word in named]):
        return
    positions = sorted({word.tokens[0] for word in words})
    with prefiller.features.remembering():
        found = force(prefiller.anatomy, config, inputs, tokens, positions, attention=True)
    prefiller.features.forget()
    for word in words:
        at = positions.index(word.tokens[0])
        yield {
            "image": item.image,
            "start": word.start,
            "new": word.new,
            "thing": word in named,
            "invented": word in named and named[word] not in chair.objects(item),
            "shares": found.shares[at].float().numpy(),
            "embedding": embedded(chat.model, [tokens[word.tokens[0]]])[0].numpy(),
            "grounding": float(found.shares[at].sum()),
            "probability": float(found.chance[at]),
            "position": word.tokens[0],
            "var": float(found.attention[at].mean()),
        }

"""What the settings mean in one tokenizer's ids: which proposals are gated, and the Yes and No pieces."""

import re
from collections.abc import Iterable
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import torch
from transformers import AutoProcessor, AutoTokenizer

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.inputs.template import Template

FUNCTION_WORDS = frozenset(
    """a about above across after against all along also although am among an and another any are around as at
    be because been before behind being below beneath beside between beyond both but by can could did do does
    down during each either every few for from had has have having he her here hers him his how however i if
    in inside into is it its itself just many may me might more most much must my near neither no nor not of
    off on onto or other our out outside over several shall she should since so some such than that the their
    them then there these they this those though through to too toward towards under until up upon us very was
    we were what when where whether which while who whom whose why will with within without would yes yet you
    your""".split()  # noqa: SIM905
)
_SPACES = "Ġ▁ "  # How tokenizers spell one.
_OPENING = re.compile(f"[{_SPACES}][a-z]+")  # A name may rightly come from general knowledge.


class Vocabulary:
    """Loads a tokenizer only if the settings need one."""

    def __init__(self, config: CRGConfig, model: Any, processor: Any = None) -> None:
        self._trigger = config.trigger
        self._answers = self._opening_answers = self._words = frozenset[int]()
        self.yes_no: tuple[int, int] | None = None
        reads_words = config.gates_heads and (config.spares_answers or config.trigger not in ("all", "first"))
        self._tokenizer: Any = None
        self._pieces: dict[int, str] = {}
        self._masks: dict[torch.device, torch.Tensor] = {}
        if not reads_words and not config.contrast and config.objective != "yes_no":
            return
        if processor is None:
            revision = getattr(model.config, "_commit_hash", None) or "main"
            loader = (
                AutoProcessor if config.objective == "yes_no" else AutoTokenizer
            )  # It has the chat template.
            processor = _from_checkpoint(model.name_or_path, revision, loader)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self._tokenizer, "encode"):
            raise InputError(f"processor must be a processor or a tokenizer, not {type(processor).__name__}.")
        if config.objective == "yes_no":
            self.yes_no = answer_pieces(processor)
        if config.spares_answers:
            self._answers = self._whole_words(["Yes", "No", "YES", "NO"])
            # Inside a sentence, a lower-case "no" is a determiner.
            self._opening_answers = self._answers | self._whole_words(["yes", "no"])
        if not isinstance(config.trigger, str):
            forms = [form for word in config.trigger for form in (word, word.lower(), word.capitalize())]
            self._words = frozenset(
                pieces[0] for _, pieces in self._spellings(forms) if self._text(pieces[0])
            )

    def triggers(self, step: int, token: int) -> bool:
        """Whether the position is gated, given how many tokens precede it and what the probe proposes."""
        if token in (self._answers if step else self._opening_answers):
            return False
        if self._trigger == "all":
            return True
        if self._trigger == "first":
            return step == 0
        if self._tokenizer is not None and self._trigger == "content":
            word = self._text(token).lower()
            return word.isalnum() and word not in FUNCTION_WORDS
        return token in self._words

    def word(self, token: int) -> str:
        """The token's letters, whatever their case and whether or not a space comes first."""
        return self._piece(token).lstrip(_SPACES).lower()

    def opens_content(self, token: int) -> bool:
        """Whether the token is a space and then lower-case Latin letters, which are no function word."""
        return _opens_content(self._piece(token))

    def content_mask(self, size: int, device: torch.device) -> torch.Tensor:
        """`opens_content` for each of the model's `size` logits."""
        if device not in self._masks:
            self._masks[device] = _content_mask(self._tokenizer, size).to(device)
        return self._masks[device]

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._tokenizer.convert_ids_to_tokens(token) or ""
        return self._pieces[token]

    def _text(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=True).strip()

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _spellings(self, words: Iterable[str]) -> list[tuple[str, list[int]]]:
        """Each word's pieces, at the start of a text and after a space."""
        return [(word, ids) for word in words for space in ("", " ") if (ids := self._encode(space + word))]

    def _whole_words(self, words: Iterable[str]) -> frozenset[int]:
        return frozenset(ids[-1] for word, ids in self._spellings(words) if self._text(ids[-1]) == word)


def _opens_content(piece: str) -> bool:
    return bool(_OPENING.fullmatch(piece)) and piece[1:] not in FUNCTION_WORDS


@lru_cache(maxsize=4)
def _content_mask(tokenizer: Any, size: int) -> torch.Tensor:
    pieces = tokenizer.convert_ids_to_tokens(list(range(min(size, len(tokenizer)))))
    mask = [_opens_content(piece or "") for piece in pieces]
    return torch.tensor(mask + [False] * (size - len(mask)), device="cpu")


def answer_tokens(processor: Any, answer: str) -> list[int]:
    """The tokens of a text, as the chat template spells it when it is the model's answer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    before = Template(processor).before_answer()
    asked, whole = (tokenizer.encode(x, add_special_tokens=False) for x in (before, before + answer))
    return whole[len(commonprefix([asked, whole])) :]  # noqa: RUF071 (not paths)


def answer_pieces(processor: Any) -> tuple[int, int]:
    """Where a chat answered with Yes first differs from the same chat answered with No."""
    for yes, no in zip(answer_tokens(processor, "Yes"), answer_tokens(processor, "No"), strict=False):
        if yes != no:
            return yes, no
    raise InputError(
        "There are no distinct Yes and No tokens in this tokenizer and chat template. "
        "Pass the model's own processor."
    )


@lru_cache(maxsize=4)
def _from_checkpoint(name: str, revision: str, loader: Any) -> Any:
    problem = (
        "These settings need the model's tokenizer, and {}. Pass processor=, or use preset='paper' alone."
    )
    if not name:
        raise InputError(problem.format("the model has no checkpoint to load it from"))
    try:
        loaded = loader.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # A damaged file fails in whichever parser reads it.
        raise InputError(problem.format(f"it did not load from {name} ({error})")) from error
    # From a folder without tokenizer files, transformers builds one that knows only its special tokens.
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(problem.format(f"{name} holds none"))
    return loaded

"""What a model's tokens spell: words, content words, and Yes and No."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, wraps
from os.path import commonprefix
from typing import Any, TypeVar

import torch
from transformers import AutoProcessor, AutoTokenizer

from crg_kernels.errors import InputError
from crg_kernels.inputs.template import Template
from crg_kernels.models.questions import Questions
from crg_kernels.text.words import is_new_content_word

T = TypeVar("T")
_SPACES = "Ġ▁ "  # How tokenizers spell one.
_OPENING = re.compile(f"[{_SPACES}][a-z]+")  # A name may rightly come from general knowledge.
_WORD_OPENING = re.compile(f"[{_SPACES}][A-Za-z]+|[A-Z][A-Za-z]*")


def _remembered(method: Callable[..., T]) -> Callable[..., T]:
    """Not functools.cache, which would keep every vocabulary and its tokenizer alive."""

    @wraps(method)
    def lookup(vocabulary: "Vocabulary", *arguments: object) -> T:
        key = (method.__name__, *arguments)
        if key not in vocabulary._known:
            vocabulary._known[key] = method(vocabulary, *arguments)
        return vocabulary._known[key]

    return lookup


class Vocabulary:
    """With no processor, it loads the checkpoint's tokenizer when that is first needed."""

    def __init__(self, model: Any, processor: Any = None) -> None:
        if processor is not None and not hasattr(getattr(processor, "tokenizer", processor), "encode"):
            raise InputError(f"processor must be a processor or a tokenizer, not {type(processor).__name__}.")
        self._processor = processor
        self._checkpoint = model.name_or_path, getattr(model.config, "_commit_hash", None) or "main"
        self._tokenizer: Any = getattr(processor, "tokenizer", processor)
        self._known: dict[object, Any] = {}

    def load(self) -> Any:
        """The tokenizer."""
        if self._tokenizer is None:
            self._tokenizer = _from_checkpoint(*self._checkpoint, AutoTokenizer)
        return self._tokenizer

    @_remembered
    def yes_no(self) -> tuple[int, int]:
        """Where a chat answered with Yes first differs from the same chat answered with No."""
        processor = self._whole_processor()
        for yes, no in zip(answer_tokens(processor, "Yes"), answer_tokens(processor, "No"), strict=False):
            if yes != no:
                return yes, no
        raise InputError(
            "There are no distinct Yes and No tokens in this tokenizer and chat template. "
            "Pass the model's own processor."
        )

    @_remembered
    def questions(self) -> Questions:
        return Questions(self._whole_processor())

    @_remembered
    def can_ask(self) -> bool:
        """Not for a model that has neither a processor nor a checkpoint with one."""
        try:
            self.load()
            self.questions()
        except InputError:
            return False
        return True

    def _whole_processor(self) -> Any:
        return self._processor or _from_checkpoint(*self._checkpoint, AutoProcessor)

    def word(self, token: int) -> str:
        """The token's letters, whatever their case and whether or not a space comes first."""
        return self._piece(token).lstrip(_SPACES).lower()

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.load().decode(list(tokens), skip_special_tokens=True).strip()

    def opens_word(self, token: int) -> bool:
        """Whether the token is Latin letters that follow a space or are capitalised."""
        return bool(_WORD_OPENING.fullmatch(self._piece(token)))

    def single_tokens(self, texts: tuple[str, ...]) -> frozenset[int]:
        """Those that spell one of these texts in the middle of a sentence."""
        spellings = (self.load().encode(f"a{text}", add_special_tokens=False) for text in texts)
        return frozenset(
            ids[-1] for text, ids in zip(texts, spellings, strict=True) if self._text(ids[-1]) == text.strip()
        )

    def is_content(self, token: int) -> bool:
        """Whether the token is letters or digits, anywhere in a word, that are no function word."""
        text = self._text(token).lower()
        return text.isalnum() and is_new_content_word(text)

    def opens_content(self, token: int) -> bool:
        """Whether the token is a space and then lower-case Latin letters, which are no function word."""
        return _opens_content(self._piece(token))

    @_remembered
    def content_mask(self, size: int, device: torch.device) -> torch.Tensor:
        """`opens_content` for each of the model's `size` logits."""
        return _content_mask(self.load(), size).to(device)

    @_remembered
    def whole_words(self, words: tuple[str, ...]) -> frozenset[int]:
        """The single tokens that spell these words."""
        return frozenset(ids[-1] for word, ids in self._spellings(words) if self._text(ids[-1]) == word)

    @_remembered
    def first_pieces(self, words: tuple[str, ...]) -> frozenset[int]:
        """The tokens that begin these words, whether or not they are capitalised."""
        forms = [form for word in words for form in (word, word.lower(), word.capitalize())]
        return frozenset(ids[0] for _, ids in self._spellings(forms) if self._text(ids[0]))

    @_remembered
    def _piece(self, token: int) -> str:
        return self.load().convert_ids_to_tokens(token) or ""

    def _text(self, token: int) -> str:
        return self.text_of([token])

    def _spellings(self, words: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
        """Each word's pieces, at the start of a text and after a space."""
        for word in words:
            for text in (word, f" {word}"):
                if ids := self.load().encode(text, add_special_tokens=False):
                    yield word, ids


def _opens_content(piece: str) -> bool:
    return bool(_OPENING.fullmatch(piece)) and is_new_content_word(piece[1:])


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


@lru_cache(maxsize=4)
def _from_checkpoint(name: str, revision: str, loader: Any) -> Any:
    problem = "This method needs the model's tokenizer, and {}. Pass processor=."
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

"""Causal Route Gating (Cheng et al., 2026): the paper's equations, from route effects to gates."""

import warnings
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field, StringConstraints
from torch import Tensor

from crg_kernels.errors import CRGWarning
from crg_kernels.methods.base import Method, Position
from crg_kernels.methods.settings import Count, GateRange, Number
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.ops.replays import replayed

VRI_EPSILON = 1e-8
CLIP_EPSILON = 1e-3
_LEAST_YES_NO_MASS = 0.05
_YES_NO = ("Yes", "No", "YES", "NO")
_OPENING_YES_NO = (*_YES_NO, "yes", "no")  # Inside a sentence, a lower-case "no" is a determiner.

_Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Words = Annotated[tuple[_Word, ...], Field(min_length=1), AfterValidator(lambda x: tuple(sorted(set(x))))]
Trigger = Annotated[
    Literal["all", "first", "content"] | _Words,
    Field(description="'all', 'first', 'content' or a list of words"),
]


def vri(visual: Tensor, text: Tensor) -> Tensor:
    """The vision reliance index of each head, from Δvis and Δtxt."""
    return visual.abs() / (visual.abs() + text.abs() + VRI_EPSILON)


def conflicts(visual: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    """Which heads are in conflict A, where Δvis > 0 > Δtxt, and in conflict B, where Δvis < 0 < Δtxt."""
    return (visual > 0) & (text < 0), (visual < 0) & (text > 0)


class HeadGating(Method):
    """What the paper's method shares with its control: the gate values, and the tokens that get them."""

    gamma: Annotated[Number, Field(gt=0, description="a positive number")] = 0.5
    conflict_a: GateRange = (0.5, 1.0)
    conflict_b: GateRange = (0.0, 0.5)
    trigger: Trigger = "all"
    spare_yes_no: bool = False  # Whether a proposed Yes or No is left ungated.

    @property
    def needs_gated_forward(self) -> bool:
        return self.conflict_a is not None or self.conflict_b is not None

    @property
    def spares_answers(self) -> bool:
        return self.spare_yes_no

    def prepare(self, vocabulary: Vocabulary) -> None:
        if self.needs_gated_forward and (self.spares_answers or self.trigger not in ("all", "first")):
            vocabulary.load()

    def acts(self, position: Position) -> bool:
        vocabulary, token = position.vocabulary, position.proposal
        answers = _YES_NO if position.step else _OPENING_YES_NO
        if self.spares_answers and token in vocabulary.whole_words(answers):
            return False
        if self.trigger == "all":
            return True
        if self.trigger == "first":
            return position.step == 0
        if self.trigger == "content":
            return vocabulary.is_content(token)
        return token in vocabulary.first_pieces(self.trigger)


class RouteGating(HeadGating):
    """Turns down the text route of the heads whose two routes conflict, the least visual ones most."""

    name = "gating"

    max_heads: Annotated[Count, Field(description="a whole number from 0")] = 11  # k
    scope: Literal["range", "layer"] = "range"  # What k counts over.
    objective: Literal["token", "yes_no"] = "token"

    @property
    def needs_gated_forward(self) -> bool:
        return self.max_heads > 0 and super().needs_gated_forward

    @property
    def spares_answers(self) -> bool:
        return self.spare_yes_no and self.objective != "yes_no"

    def prepare(self, vocabulary: Vocabulary) -> None:
        super().prepare(vocabulary)
        if self.objective == "yes_no":
            vocabulary.yes_no()

    def objective_tokens(self, position: Position) -> tuple[int] | tuple[int, int]:
        """The paper scores a benchmark's questions by log p(Yes) - log p(No), and all else by log p(y*)."""
        asks = self.objective == "yes_no" or (position.is_question and not self.spare_yes_no)
        if position.step or not asks:
            return (position.proposal,)
        yes_no = position.vocabulary.yes_no()
        mass = float(position.logits.softmax(-1)[list(yes_no)].sum())
        if mass < _LEAST_YES_NO_MASS:
            warnings.warn(
                f"objective='yes_no', but Yes and No (ids {yes_no}) hold only a small share of the first "
                "token's probability. Is the prompt a yes/no question in the model's chat template?",
                CRGWarning,
                stacklevel=2,
            )
        return yes_no

    def gates(self, effects: Tensor) -> Tensor:
        by_position = effects.reshape(-1, *effects.shape[-3:])
        return replayed((type(self), repr(self)), self._gates, by_position).view(effects.shape)

    def _gates(self, effects: Tensor) -> Tensor:
        # With the layers flattened, a stable sort breaks ties by layer and then by head.
        pooled = effects.flatten(-3, -2) if self.scope == "range" else effects
        visual, text = pooled.unbind(-1)
        order = vri(visual, text).argsort(dim=-1, stable=True)
        in_a, in_b = conflicts(visual.gather(-1, order), text.gather(-1, order))
        sorted_gates = torch.ones_like(text)
        for in_conflict, bounds in ((in_a, self.conflict_a), (in_b, self.conflict_b)):
            if bounds is not None:
                sorted_gates = self._schedule(in_conflict, *bounds, others=sorted_gates)
        text_gates = torch.empty_like(text).scatter_(-1, order, sorted_gates).view(effects.shape[:-1])
        return torch.stack([torch.ones_like(text_gates), text_gates], -1)

    def _schedule(self, in_conflict: Tensor, g_min: float, g_max: float, others: Tensor) -> Tensor:
        """g_txt for the first n <= k heads in a conflict, with all heads in order of rising VRI."""
        rank = in_conflict.cumsum(-1) - 1  # i
        last_rank = rank[..., -1:].clamp(max=self.max_heads - 1)  # n - 1
        fraction = rank.to(others.dtype) / last_rank
        share = (self.gamma * fraction.log()).exp()  # `pow` rounds a tensor's end differently from the rest.
        share = share.clamp(CLIP_EPSILON, 1 - CLIP_EPSILON).masked_fill(last_rank == 0, 0)
        return torch.where(in_conflict & (rank <= last_rank), g_min + (g_max - g_min) * share, others)

"""The decoding rule: from logits to the scores whose largest entry is the token."""

import torch
from torch import Tensor
from transformers.generation import LogitsProcessorList, logits_process

# Functions of the tokens so far and the logits alone, so a draft may go through them and be dropped.
_STATELESS = frozenset(
    getattr(logits_process, name)
    for name in (
        "EncoderNoRepeatNGramLogitsProcessor",
        "EncoderRepetitionPenaltyLogitsProcessor",
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "ExponentialDecayLengthPenalty",
        "ForcedBOSTokenLogitsProcessor",
        "ForcedEOSTokenLogitsProcessor",
        "InfNanRemoveLogitsProcessor",
        "LogitNormalization",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "SuppressTokensAtBeginLogitsProcessor",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopHLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    )
)


# These look at the scores' values alone, and ignore those at -inf.
_VALUE_ONLY = (
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.MinPLogitsWarper,
)
_ROOM_FOR_TIES = 64


def gumbel(seed: int, step: int, like: Tensor) -> Tensor:
    """Noise whose sum with scores has a sample as its largest entry: a function of seed, step and row."""
    # An odd multiplier spreads the steps over the low 32 bits, which are all that the CPU generator reads.
    generator = torch.Generator(like.device).manual_seed((seed + step * 0x9E3779B97F4A7C15) % 2**63)
    uniform = torch.rand(like.shape, generator=generator, device=like.device, dtype=torch.float32)
    return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()


class Rule:
    """Greedy, or sampled with the same noise for a position's proposal and for its emitted token."""

    def __init__(self, processors: LogitsProcessorList, sample: bool) -> None:
        self._stateless = [processor for processor in processors if type(processor) in _STATELESS]
        self._all = processors
        self.stateless = len(self._stateless) == len(processors)
        # After top-k, top-p need not sort the whole vocabulary, which would cost a CPU a fifth of a sweep.
        self._narrow_from = len(self._stateless)
        for index, processor in enumerate(self._stateless[:-1]):
            if type(processor) is logits_process.TopKLogitsWarper and all(
                type(later) in _VALUE_ONLY and later.filter_value == -torch.inf
                for later in self._stateless[index:]
            ):
                self._narrow_from = index
        self._seed = int(torch.randint(2**62, (), device="cpu")) if sample else None
        self._noise: dict[int, Tensor] = {}

    def propose(self, step: int, ids: Tensor, logits: Tensor) -> Tensor:
        """The deciding scores for the probe's logits. Any number of calls leave no trace."""
        return self._perturbed(step, self._processed(ids, logits))

    def emit(self, step: int, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """(processed, deciding) scores for the gated logits. Once per position, unless `stateless`."""
        scores = self._processed(ids, logits) if self.stateless else self._all(ids, logits.clone())
        return scores, self._perturbed(step, scores)

    def forget(self, step: int) -> None:
        self._noise.pop(step, None)

    def _processed(self, ids: Tensor, scores: Tensor) -> Tensor:
        for processor in self._stateless[: self._narrow_from]:
            scores = processor(ids, scores)
        if not (rest := self._stateless[self._narrow_from :]):
            return scores
        values, tokens = scores.topk(min(rest[0].top_k + _ROOM_FOR_TIES, scores.shape[-1]))
        for processor in rest:
            values = processor(ids, values)
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, values)

    def _perturbed(self, step: int, scores: Tensor) -> Tensor:
        if self._seed is None:
            return scores
        if step not in self._noise:
            self._noise[step] = gumbel(self._seed, step, scores)
        return scores + self._noise[step]

"""The verify method's decisions for one answer, from its whole text at every step."""

import math
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from torch import Tensor

from crg_kernels.text.things import Thing, find_things
from crg_kernels.text.words import FUNCTION_WORDS, SENTENCE, WORD

LEAST_MASS = 0.5


class Verifier:
    """`logits_after` gives the model's logits after the prompt and some other tokens."""

    def __init__(
        self, prompt: list[int], processor: Any, bar: float, logits_after: Callable[[list[int]], Tensor]
    ) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.prompt, self.bar, self.logits_after = prompt, bar, logits_after
        self.named = {thing.noun for thing in find_things(self.text(prompt))}
        self.accepted = self.seen_words = self.tries = 0
        self.bans: list[tuple[list[int], set[int], set[int]]] = []  # After these tokens, and from there on.

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def banned(self, answer: list[int]) -> list[int]:
        here = [token for before, tokens, _ in self.bans if before == answer for token in tokens]
        return here + [
            token for before, _, tokens in self.bans if len(before) <= len(answer) for token in tokens
        ]

    def review(
        self, answer: list[int], seeing: list[float], blind: list[float], finished: bool
    ) -> int | None:
        """The step to go back to, if any. The other lists have each token's log-probability."""
        while tokens := answer[self.accepted :][:64]:
            text = self.text(tokens)
            end = sentence.end() if (sentence := SENTENCE.match(text)) else 0
            if end == len(text) and len(tokens) < 64 and not finished:
                return None
            stop = self.accepted + len(tokens) if end == len(text) else self.step_at(tokens, end)
            steps = range(self.accepted, max(stop, self.accepted + 1))
            text = text[: self.spelled(tokens, len(steps))]
            scored = [step for step in steps if self.opens_new_word(answer, step)]
            seen_words = self.seen_words + sum(seeing[step] - blind[step] > math.log(2) for step in scored)
            things = [x for x in find_things(text) if x.is_claimed and x.noun not in self.named]
            for thing in things if seen_words >= 2 and self.tries < 5 else ():
                step = self.step_at(tokens, thing.start)
                log_p, evidence = (seeing[step], seeing[step] - blind[step]) if step in scored else (0, 0)
                if (
                    evidence < 1.5
                    and self.margin(thing) + 3 * max(log_p, -4) + 3 * max(evidence, 0) < self.bar
                ):
                    return self.take_back(answer, tokens, text, thing)
            self.named |= {thing.noun for thing in things}
            self.accepted, self.seen_words, self.tries = steps.stop, seen_words, 0
        return None

    def spelled(self, tokens: list[int], count: int) -> int:
        """How much of the tokens' text the first few spell."""
        texts = (self.tokenizer.decode(tokens[:end], skip_special_tokens=True) for end in range(count + 1))
        return max(len(commonprefix([text.lstrip(), self.text(tokens)])) for text in texts)  # noqa: RUF071

    def step_at(self, tokens: list[int], character: int) -> int:
        return self.accepted + next(n for n in range(len(tokens)) if self.spelled(tokens, n + 1) > character)

    def opens_new_word(self, answer: list[int], step: int) -> bool:
        tokens = self.prompt + answer[: step + 1]
        *earlier, piece = (re.sub("[Ġ▁]", " ", x or "") for x in self.tokenizer.convert_ids_to_tokens(tokens))
        used = FUNCTION_WORDS | {x.lstrip(" ").lower() for x in earlier}
        return bool(re.fullmatch(" [A-Za-z]+|[A-Z][A-Za-z]*", piece)) and piece.strip().lower() not in used

    def take_back(self, answer: list[int], tokens: list[int], text: str, thing: Thing) -> int:
        self.tries += 1
        place, here = thing.start, set()
        if link := re.search(r"(,|,? and|,? or)( an?| some| the)? $", text[:place]):
            place, here = link.start(), self.whole_tokens(",", " and", " or")
        elif self.tries % 2 == 0 and (words := list(WORD.finditer(text[:place]))):
            kinds = "".join("f" if word[0].lower() in FUNCTION_WORDS else "c" for word in words)
            place = words[
                max(kinds.rfind("cf"), 0)
            ].start()  # The last content word before the thing's phrase.
        step = self.step_at(tokens, place)
        self.bans.append((answer[:step], here | {answer[step]}, self.whole_tokens(f" {thing.text}")))
        return step

    def whole_tokens(self, *texts: str) -> set[int]:
        last = {text: self.tokenizer.encode(f"a{text}", add_special_tokens=False)[-1] for text in texts}
        return {token for text, token in last.items() if self.text([token]) == text.strip()}

    def margin(self, thing: Thing) -> float:
        """log p(Yes) - log p(No). It is infinite if the model answers neither."""
        question = f"Answer yes or no. Is there {thing.with_article}?"
        chats = [self.chat(question, reply) for reply in ("Yes", "yes", "No", "no")]
        asked = list(commonprefix([chats[0], chats[2]]))  # noqa: RUF071
        log_p = self.logits_after(asked).double().log_softmax(-1)
        replies = [list({chat[len(asked)] for chat in pair}) for pair in (chats[:2], chats[2:])]
        yes, no = (float(log_p[tokens].logsumexp(0)) for tokens in replies)
        return yes - no if math.exp(yes) + math.exp(no) >= LEAST_MASS else math.inf

    def chat(self, question: str, reply: str) -> list[int]:
        """The tokens from the first answer on."""

        def rendered(*texts: str) -> str:
            if not self.processor.chat_template:
                return "\n".join(texts[1:])
            plain = self.processor is self.tokenizer
            turns = [
                {"role": role, "content": text if plain else [{"type": "text", "text": text}]}
                for role, text in zip(("user", "assistant") * 2, texts, strict=False)
            ]
            return self.processor.apply_chat_template(turns, tokenize=False)

        before, _, after = rendered("Is it?", "OK.", question, reply).partition("OK.")
        opening, whole = self.tokenizer([before, f"{before}OK.{after}"], add_special_tokens=False)[
            "input_ids"
        ]
        return whole[len(commonprefix([opening, whole])) :]  # noqa: RUF071

"""From photos and a prompt to a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image

from crg_kernels.errors import InputError

DEFAULT_PROMPT = "Please describe this image in detail."


@dataclass(frozen=True)
class Chat:
    """Single chat turns with one model."""

    model: Any
    processor: Any
    one_tile: bool = False

    def inputs(self, images: Sequence[Image], prompt: str, max_new_tokens: int) -> Any:
        """A batch of one, ready for `generate`."""
        text = self._text(len(images), prompt)
        options: dict[str, Any] = {"images": [list(images)]} if images else {}
        if images and self.one_tile:
            options["do_image_splitting"] = False
        if not self._adds_special_tokens(text):
            options["add_special_tokens"] = False
        inputs = self.processor(text=[text], return_tensors="pt", **options)
        self.require_room(inputs["input_ids"].shape[1], max_new_tokens)
        return inputs.to(self.model.device, self.model.dtype)

    def unexpanded(self, images: int, prompt: str) -> list[int]:
        """The turn's tokens while each image is still one placeholder."""
        text = self._text(images, prompt)
        return self.processor.tokenizer.encode(text, add_special_tokens=self._adds_special_tokens(text))

    def require_room(self, length: int, max_new_tokens: int) -> None:
        limit = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", torch.inf)
        if length + max_new_tokens > limit:
            raise InputError(
                f"The prompt has {length} tokens and the answer up to {max_new_tokens}, but the model reads "
                f"{limit} at most. Shorten the prompt, lower --max-new-tokens or pass --one-tile."
            )

    def _adds_special_tokens(self, text: str) -> bool:
        return not text.startswith(self.processor.tokenizer.bos_token or "\0")

    def _text(self, images: int, prompt: str) -> str:
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        processor = self.processor
        marks = [mark for kind in ("image", "video") if (mark := getattr(processor, f"{kind}_token", None))]
        if found := [str(mark) for mark in marks if str(mark) in prompt]:
            raise InputError(
                f"The prompt contains {found[0]}, which this model reads as an image. Leave it out."
            )
        if not processor.chat_template:
            return prompt
        content = [*({"type": "image"} for _ in range(images)), {"type": "text", "text": prompt}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )

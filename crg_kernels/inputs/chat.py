"""From photos and a prompt to a model's inputs."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image

from crg_kernels.errors import CRGWarning, InputError
from crg_kernels.inputs.template import Template

MATCH_THE_PROCESSOR = (
    "Use the processor files that belong to these weights, as a current transformers saves them."
)


@dataclass(frozen=True)
class Chat:
    """Single chat turns with one model."""

    model: Any
    processor: Any
    one_tile: bool = False

    def __post_init__(self) -> None:
        if self.one_tile and not self._splits_images:
            warnings.warn(
                f"--one-tile has no effect, since {type(self.processor).__name__} has no image splitting "
                "to turn off. Leave it out.",
                CRGWarning,
                stacklevel=3,
            )

    def inputs(self, images: Sequence[Image], prompt: str, max_new_tokens: int) -> Any:
        """A batch of one, ready for `generate`."""
        text = self._text(len(images), prompt)
        options: dict[str, Any] = {"images": [list(images)]} if images else {}
        if images and self.one_tile and self._splits_images:
            options["do_image_splitting"] = False
        if not self._adds_special_tokens(text):
            options["add_special_tokens"] = False
        try:
            inputs = self.processor(text=[text], return_tensors="pt", **options)
        except Exception as error:  # Processors check little, and fail wherever their arithmetic does.
            raise InputError(self._explain(error, images)) from error
        inputs.pop("labels", None)  # PaliGemma's processor adds them, for training.
        if "token_type_ids" not in inspect.signature(self.model.forward).parameters:
            inputs.pop("token_type_ids", None)  # Some tokenizers add them for any model.
        if images:
            self._require_image_tokens(inputs["input_ids"])
        self.require_room(inputs["input_ids"].shape[1], max_new_tokens)
        return inputs.to(self.model.device, self.model.dtype)

    def unexpanded(self, images: int, prompt: str) -> list[int]:
        """The turn's tokens while each image is still one placeholder."""
        text = self._text(images, prompt)
        return self.processor.tokenizer.encode(text, add_special_tokens=self._adds_special_tokens(text))

    def require_room(self, length: int, max_new_tokens: int) -> None:
        limit = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        if limit and length + max_new_tokens > limit:
            raise InputError(
                f"The prompt has {length} tokens and the answer up to {max_new_tokens}, but the model reads "
                f"{limit} at most. Shorten the prompt, lower --max-new-tokens or pass --one-tile."
            )

    @cached_property
    def _template(self) -> Template:
        return Template(self.processor)

    @property
    def _splits_images(self) -> bool:
        return hasattr(self.processor.image_processor, "do_image_splitting")

    def _adds_special_tokens(self, text: str) -> bool:
        bos = self.processor.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def _text(self, images: int, prompt: str) -> str:
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        self._refuse_placeholder("video", prompt)
        if self._template.places_images:
            self._refuse_placeholder("image", prompt)
        else:
            prompt = self._with_placeholders(images, prompt)
        return self._template.question(prompt, images)

    def _placeholder(self, kind: str) -> str:
        return str(getattr(self.processor, f"{kind}_token", None) or "")

    def _refuse_placeholder(self, kind: str, prompt: str) -> None:
        if (placeholder := self._placeholder(kind)) and placeholder in prompt:
            raise InputError(
                f"The prompt contains {placeholder}, which this model reads as an image. Leave it out."
            )

    def _with_placeholders(self, images: int, prompt: str) -> str:
        """The images go before the prompt, unless it places them itself."""
        placeholder, config = self._placeholder("image"), self.model.config
        if not placeholder:
            return prompt
        if not images:  # A method may ask the same prompt again without its images.
            return prompt.replace(placeholder, "")
        if found := prompt.count(placeholder):
            if found != images:
                raise InputError(
                    f"The number of {placeholder} in the prompt is {found}, and the number of images is "
                    f"{images}. Write one for each image, or none."
                )
            return prompt
        if config.model_type == "paligemma":  # Its processor adds the separators.
            return placeholder * images + prompt
        if hasattr(config, "vision_start_token_id"):  # Qwen's models expect each image between two marks.
            marks = [config.vision_start_token_id, config.vision_end_token_id]
            start, end = self.processor.tokenizer.convert_ids_to_tokens(marks)
            return f"{start}{placeholder}{end}" * images + prompt
        return f"{placeholder}\n" * images + prompt

    def _require_image_tokens(self, ids: torch.Tensor) -> None:
        token = getattr(self.model.config, "image_token_id", None)
        if token is not None and token not in ids:
            raise InputError(
                f"The processor put none of the model's image tokens (id {token}) in the prompt. "
                + MATCH_THE_PROCESSOR
            )

    def _explain(self, error: Exception, images: Sequence[Image]) -> str:
        name = type(self.processor).__name__
        if getattr(self.processor, "patch_size", 0) is None:
            return (
                f"{name} has no patch size, so it cannot count an image's tokens. Set patch_size, "
                "vision_feature_select_strategy and num_additional_image_tokens in processor_config.json."
            )
        cause = str(error).strip().rstrip(".") or type(error).__name__
        if not images:
            return f"{name} rejected a prompt with no image: {cause}. Pass an image."
        sizes = ", ".join(f"{image.width}×{image.height}" for image in images)
        return (
            f"{name} rejected the prompt with its images ({sizes} pixels): {cause}. Crop or pad an image "
            "that is very thin or small. If every image fails, check the checkpoint's processor files."
        )


def require_processor(processor: Any) -> None:
    """From a folder that lacks some of a processor's files, transformers loads a part of one."""
    for part in ("tokenizer", "image_processor"):
        if getattr(processor, part, None) is None:
            raise InputError(
                f"The processor is a {type(processor).__name__}, which has no {part.replace('_', ' ')}. "
                + MATCH_THE_PROCESSOR
            )

"""The options that choose a model and its settings, shared by the commands that load one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, wraps
from typing import Annotated, Any, Literal

import torch
import typer
from PIL.Image import Image
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from crg_kernels.config import CRGConfig
from crg_kernels.decoders.anatomy import Anatomy
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.ops import Backend

DEFAULT_PROMPT = "Please describe this image in detail."
Prompt = Annotated[str, typer.Option(help="What to ask about the image.")]


def _model(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model")


def _setting(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Gating")


@dataclass
class Session:
    """Each field is an option. Nothing loads until it is used."""

    model: Annotated[str, _model("A Hugging Face model id, or a folder.")] = (
        "HuggingFaceTB/SmolVLM-500M-Instruct"
    )
    device: Annotated[str | None, _model("Default: cuda if there is one, or else cpu.")] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        _model("Default: the checkpoint's, or float32 on a CPU that is slow at 16 bits."),
    ] = None
    one_tile: Annotated[
        bool, _model("Do not split the image into tiles (SmolVLM, Idefics3).", "--one-tile")
    ] = False
    preset: Annotated[Literal["paper"] | None, _setting("Gate exactly as the paper does.")] = None
    layers: Annotated[tuple[int, int] | None, _setting("0-based, both included.", "FIRST LAST")] = None
    max_heads: Annotated[int | None, _setting("The most heads gated for each kind of conflict (k).")] = None
    gamma: Annotated[float | None, _setting("The exponent of the gate schedule.")] = None
    conflicts: Annotated[Literal["both", "a", "b"], _setting("Which kinds of conflict to gate.")] = "both"
    scope: Annotated[Literal["range", "layer"] | None, _setting("What k counts over.")] = None
    objective: Annotated[
        Literal["token", "yes_no"] | None, _setting("What the first token's effects explain.")
    ] = None
    trigger: Annotated[Literal["all", "first", "content"] | None, _setting("Which tokens are gated.")] = None
    word: Annotated[list[str] | None, _setting("Gate only this word. Repeat it for more.")] = None
    backend: Annotated[Backend | None, _setting("Which kernels run.")] = None
    lookahead: Annotated[int | None, _setting("The most tokens probed before a check. Default: auto.")] = None
    decoder: Annotated[Literal["auto", "fused", "general"] | None, _setting("Which decoder runs.")] = None

    def __post_init__(self) -> None:
        names = (field.name for field in fields(CRGConfig))
        settings = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        if self.conflicts != "both":
            settings["conflict_b" if self.conflicts == "a" else "conflict_a"] = None
        if self.word and settings.setdefault("trigger", self.word) != self.word:
            raise InputError("--word is a trigger of its own. Leave out --trigger.")
        self.config = CRGConfig(**settings)
        self.torch_device = find_device(self.device)

    @property
    def torch_dtype(self) -> str:
        slow = self.torch_device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
        return self.dtype or ("float32" if slow else "auto")

    def check_model(self) -> None:
        """Fail, if it can be foreseen, before the weights download."""
        config = self._load(AutoConfig)
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise UnsupportedError(
                f"{self.model} is not a vision-language model. Pass one, such as {Session.model}."
            )
        with torch.device("meta"):
            Anatomy(AutoModelForImageTextToText.from_config(config, trust_remote_code=False)).gated_layers(
                self.config
            )

    @cached_property
    def network(self) -> Any:
        self.check_model()
        network = self._load(AutoModelForImageTextToText, dtype=self.torch_dtype, use_safetensors=True)
        return network.to(self.torch_device)

    @cached_property
    def processor(self) -> Any:
        return self._load(AutoProcessor)

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.model, trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise InputError(
                f"Cannot load {self.model}: {str(error).strip()}\n"
                "--model takes a model id or folder with safetensors weights and no remote code."
            ) from error

    def inputs(self, images: list[Image], prompt: str, max_new_tokens: int) -> Any:
        """One chat turn, ready for `generate`."""
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        network, processor = self.network, self.processor
        marks = [mark for kind in ("image", "video") if (mark := getattr(processor, f"{kind}_token", None))]
        if found := [str(mark) for mark in marks if str(mark) in prompt]:
            raise InputError(
                f"The prompt contains {found[0]}, which this model reads as an image. Leave it out."
            )
        text = prompt
        if processor.chat_template:
            content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
            text = processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
        options: dict[str, Any] = {"do_image_splitting": False} if self.one_tile else {}
        if text.startswith(processor.tokenizer.bos_token or "\0"):
            options["add_special_tokens"] = False
        inputs = processor(text=[text], images=[images], return_tensors="pt", **options)
        length = inputs["input_ids"].shape[1]
        limit = getattr(network.config.get_text_config(decoder=True), "max_position_embeddings", torch.inf)
        if length + max_new_tokens > limit:
            raise InputError(
                f"The prompt has {length} tokens and the answer up to {max_new_tokens}, but the model reads "
                f"{limit} at most. Shorten the prompt, lower --max-new-tokens or pass --one-tile."
            )
        return inputs.to(network.device, network.dtype)


def find_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def with_session(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `Session`, and pass it their values as its first argument."""
    shared = inspect.signature(Session).parameters

    @wraps(command)
    def run(**options: Any) -> None:
        command(Session(**{name: options.pop(name) for name in shared}), **options)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

"""The options that choose a model and its settings, shared by the commands that load one."""

import os
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
import typer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.hf.loading import load_network, loading
from crg_kernels.inputs.chat import Chat, require_processor
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.ops import Backend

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
    preset: Annotated[
        str | None, _setting("Gate exactly as the paper does, or as crg tune found.", "paper|FILE")
    ] = None
    contrast: Annotated[float | None, _setting("The strength of route contrast, the default method.")] = None
    evidence: Annotated[float | None, _setting("The nats that a word must owe to the image.")] = None
    layers: Annotated[tuple[int, int] | None, _setting("0-based, both included.", "FIRST LAST")] = None
    max_heads: Annotated[int | None, _setting("The most heads gated for each kind of conflict (k).")] = None
    gamma: Annotated[float | None, _setting("The exponent of the gate schedule.")] = None
    conflicts: Annotated[Literal["both", "a", "b"] | None, _setting("Which kinds of conflict to gate.")] = (
        None
    )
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
        if self.conflicts:
            paper = CRGConfig("paper")
            settings["conflict_a"] = None if self.conflicts == "b" else paper.conflict_a
            settings["conflict_b"] = None if self.conflicts == "a" else paper.conflict_b
        if self.word and settings.setdefault("trigger", self.word) != self.word:
            raise InputError("--word is a trigger of its own. Leave out --trigger.")
        self.config = CRGConfig(**settings)
        self.torch_device = find_device(self.device)

    @property
    def torch_dtype(self) -> str:
        slow = self.torch_device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
        return self.dtype or ("float32" if slow else "auto")

    @cached_property
    def architecture(self) -> Any:
        with loading(self.model):
            return AutoConfig.from_pretrained(self.model, trust_remote_code=False)

    def check_model(self) -> None:
        """Fail, if it can be foreseen, before the weights download."""
        config = self.architecture
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise UnsupportedError(
                f"{self.model} is not a vision-language model. Pass one, such as {Session.model}."
            )
        with loading(self.model), torch.device("meta"):
            outline = AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
        Anatomy(outline).gated_layers(self.config)

    @cached_property
    def network(self) -> Any:
        self.check_model()
        return load_network(self.model, self.architecture, self.torch_dtype, self.torch_device)

    @cached_property
    def processor(self) -> Any:
        with loading(self.model):
            processor = AutoProcessor.from_pretrained(self.model, trust_remote_code=False)
        require_processor(processor)
        return processor

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.network, self.processor, self.one_tile)


def find_device(name: str | None) -> torch.device:
    gpu = f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cuda"  # Under torchrun.
    try:
        return torch.empty(0, device=name or (gpu if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error

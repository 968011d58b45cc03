"""A gated transformers model, as lmms-eval asks for one."""

from typing import Any

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from PIL.Image import Image
from rich.progress import track

from crg_kernels import InputError, UnsupportedError, enable
from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import console
from crg_kernels.inputs.images import as_shown
from crg_kernels.jobs.job import grouped, pieces
from crg_kernels.models.prefill import Prefilled, Prefiller

_MAX_NEW_TOKENS = 1024  # As in lmms-eval's llava_hf.
_IMPLIED_STOP = "\n\n"  # lmms-eval gives it to every task that names no stop, and its models pass over it.


class GatedModel(lmms):
    """`settings` are those of `crg.enable`. A range is written with a colon, as in layers=8:18."""

    def __init__(
        self,
        pretrained: str = Session.model,
        batch_size: int | str = 1,
        device: str | None = None,
        dtype: Any = None,
        one_tile: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not str(batch_size).isdecimal() or not int(batch_size):
            raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}.")
        self.accelerator = Accelerator()
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        session = Session(pretrained, device if self._world_size == 1 else None, dtype, one_tile)
        for name in settings.keys() & {"layers", "conflict_a", "conflict_b"}:
            if isinstance(settings[name], str):
                settings[name] = [*map(int if name == "layers" else float, settings[name].split(":"))]
        enable(session.network, session.processor, **settings)
        self.model, self.tokenizer, self.device = (
            session.network,
            session.processor.tokenizer,
            session.torch_device,
        )
        self._prefiller = Prefiller(session.chat)
        self.batch_size = int(batch_size) if self._prefiller.batches else 1

    def generate_until(self, requests: list[Any]) -> list[str]:
        answers = {}
        alike = grouped(enumerate(requests), lambda pair: repr(pair[1].args[1]))
        batches = [batch for group in alike for batch in pieces(group, self.batch_size)]
        for batch in track(batches, "Answering", console=console(stderr=True), disable=self._rank > 0):
            task_options = batch[0][1].args[1]
            stops = _stops(task_options)
            self._prefiller.features.forget()
            inputs = self._prefiller.batch([self._prefill(request) for _, request in batch])
            rows = self.model.generate(
                **inputs,
                **_generation_options(task_options),
                stop_strings=stops or None,
                tokenizer=self.tokenizer,
            )
            for (index, _), row in zip(batch, rows[:, inputs["input_ids"].shape[1] :], strict=True):
                text = self.tokenizer.decode(row, skip_special_tokens=True)
                answers[index] = text[: min((text.find(x) for x in stops if x in text), default=None)].strip()
        return [answers[index] for index in range(len(requests))]

    def _prefill(self, request: Any) -> Prefilled:
        context, _, visuals_of, document, task, split = request.args
        images = visuals_of(self.task_dict[task][split][document]) or []
        if not all(isinstance(image, Image) for image in images):
            raise UnsupportedError(f"The task {task} has video or audio, and this plug-in takes only images.")
        prompt = context.replace("<image>", "").strip()  # The chat template places the images.
        # Only the prompt must fit. Tasks set limits as long as a whole context, which answers seldom reach.
        return self._prefiller.prefill(list(map(as_shown, images)), [prompt], max_new_tokens=1)[0]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise UnsupportedError(
            "CRG acts on the token that the model proposes, so it gives a set text no likelihood."
        )

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise UnsupportedError("This plug-in answers single turns only.")


def _stops(task_options: dict[str, Any]) -> list[str]:
    until = task_options.get("until") or []
    if isinstance(until, str):
        until = [until]
    return [stop for stop in until if stop and stop != _IMPLIED_STOP]


def _generation_options(task_options: dict[str, Any]) -> dict[str, Any]:
    """What lmms-eval's transformers models take from a task. Its other options are for other models."""
    temperature = task_options.get("temperature") or 0
    options = {
        "max_length": None,
        "max_new_tokens": task_options.get("max_new_tokens") or _MAX_NEW_TOKENS,
        "num_beams": task_options.get("num_beams") or 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "do_sample": temperature > 0,  # Whatever the task's do_sample says.
    }
    if temperature > 0:
        options["temperature"] = float(temperature)
        options["top_p"] = task_options.get("top_p")
        if "top_k" in task_options:
            options["top_k"] = task_options["top_k"]
    return options

"""crg generate"""

from collections.abc import Callable
from os.path import commonprefix
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.table import Table
from rich.text import Text
from transformers import TextStreamer

from crg_kernels.analysis.timing import twin
from crg_kernels.cli.images import load_image
from crg_kernels.cli.session import DEFAULT_PROMPT, Prompt, Session, with_session
from crg_kernels.cli.terminal import AsJson, console, print_json, printable
from crg_kernels.integration.switch import enable

FORMAT_VERSION = 1
MARK = "»"


@with_session
def generate(
    session: Session,
    images: Annotated[list[Path], typer.Argument(help="Each gets an answer of its own.", metavar="IMAGE...")],
    prompt: Prompt = DEFAULT_PROMPT,
    compare: Annotated[bool, typer.Option("--compare", help="Show the ungated answer beside it.")] = False,
    together: Annotated[bool, typer.Option("--together", help="Put all the images in one prompt.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt about each image, with gated greedy decoding."""
    for path in images:  # A bad file should not cost a model's download, nor half a run.
        load_image(path)
    models = {"gated": session.network} | ({"ungated": twin(session.network)} if compare else {})
    enable(session.network, session.processor, session.config)
    groups = [images] if together else [[path] for path in images]
    for paths in groups:
        inputs = session.inputs([load_image(path) for path in paths], prompt, max_new_tokens)
        answers = _Answers(models, inputs, session.processor.tokenizer, max_new_tokens)
        if as_json:
            answers.generate()
            record = {"format_version": FORMAT_VERSION, "images": list(map(str, paths)), "prompt": prompt}
            record["text"] = answers.texts["gated"]
            if compare:
                record |= {"ungated_text": answers.texts["ungated"], "diverges_at": answers.parting()}
            print_json(record)
            continue
        if len(groups) > 1:
            typer.echo(f"== {printable(paths[0])}")
        if compare:
            with Live(get_renderable=answers.table, console=console()):
                answers.generate()
        else:
            answers.generate(lambda piece: typer.echo(printable(piece), nl=False))
        typer.echo()


class _Answers:
    """The answers of the gated model, and perhaps the ungated one, as they grow."""

    def __init__(self, models: dict[str, Any], inputs: Any, tokenizer: Any, max_new_tokens: int) -> None:
        self._models, self._inputs, self._tokenizer, self._limit = models, inputs, tokenizer, max_new_tokens
        self.texts = dict.fromkeys(models, "")
        self._complete = False

    def generate(self, show: Callable[[str], object] = len) -> None:
        for name, model in self._models.items():

            def add(piece: str, stream_end: bool = False, name: str = name) -> None:
                piece = piece if self.texts[name] else piece.lstrip()
                self.texts[name] += piece
                show(piece)

            streamer = TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
            streamer.on_finalized_text = add
            model.generate(
                **self._inputs, max_new_tokens=self._limit, do_sample=False, num_beams=1, streamer=streamer
            )
        self._complete = True

    def parting(self) -> int | None:
        """The start of the first word in which the two texts differ, if they do."""
        gated, ungated = self.texts.values()
        if gated == ungated or (not self._complete and gated.startswith(ungated)):
            return None
        shared = commonprefix([gated, ungated])  # noqa: RUF071 (these are not paths)
        if all(text[len(shared) :][:1].strip() == "" for text in (gated, ungated)):
            return len(shared)
        return max(shared.rfind(" "), shared.rfind("\n")) + 1

    def table(self) -> Table:
        at = self.parting()
        note = (
            f"The texts part at {MARK}."
            if at is not None
            else "Gating changed nothing."
            if self._complete
            else ""
        )
        table = Table(caption=note, expand=True)
        cells = []
        for title, text in zip(("Gated (CRG)", "Ungated"), self.texts.values(), strict=True):
            table.add_column(title, ratio=1, overflow="fold")
            cells.append(Text(printable(text[:at])))
            if at is not None:
                cells[-1].append(MARK, "bold reverse").append(printable(text[at:]), "cyan")
        table.add_row(*cells)
        return table

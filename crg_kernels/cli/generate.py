"""crg generate"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os.path import commonprefix
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.table import Table
from rich.text import Text
from transformers import TextStreamer

from crg_kernels.cli.doubts import Doubts
from crg_kernels.cli.jobs import BATCH_SIZE, BatchSize, FeatureFolder, LongJob, identity
from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Prompt, Session
from crg_kernels.cli.terminal import AsJson, console, print_json, printable
from crg_kernels.errors import InputError
from crg_kernels.hf.generate import GREEDY
from crg_kernels.hf.switch import enable
from crg_kernels.inputs.chat import DEFAULT_PROMPT
from crg_kernels.inputs.images import load_image
from crg_kernels.io.outputs import is_stream, require_writable, stream_to
from crg_kernels.jobs.journal import Record, as_lines
from crg_kernels.jobs.method import Method
from crg_kernels.jobs.requests import is_batch, read_requests
from crg_kernels.profiling.timing import twin

FORMAT_VERSION = 1
MARK = "»"


@with_options(Doubts)
@with_options(Session)
def generate(
    session: Session,
    doubts: Doubts,
    images: Annotated[
        list[Path],
        typer.Argument(help="Photos, folders of them, or JSON Lines files of requests.", metavar="INPUT..."),
    ],
    prompt: Prompt = DEFAULT_PROMPT,
    compare: Annotated[bool, typer.Option("--compare", help="Show the ungated answer beside it.")] = False,
    together: Annotated[bool, typer.Option("--together", help="Put all the images in one prompt.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    output: Annotated[
        Path | None, typer.Option(help="Write JSON Lines here. Run it again to resume.", dir_okay=False)
    ] = None,
    batch_size: BatchSize = BATCH_SIZE,
    features: FeatureFolder = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt about each image, with gated greedy decoding."""
    scores = as_json or doubts.edits
    if output or any(map(is_batch, images)):
        if compare or together:
            raise InputError(
                "--compare and --together are for photos that are named one by one, with no --output."
            )
        _batch(session, doubts, scores, images, prompt, max_new_tokens, output, batch_size, features)
        return
    if compare and doubts.edits:
        raise InputError(
            "--compare shows whole answers. Leave it out, in order to mark or drop doubtful words."
        )
    for path in images:  # A bad file should not cost a model's download, nor half a run.
        load_image(path)
    describe = doubts.describer(session)
    models = {"gated": session.network} | ({"ungated": twin(session.network)} if compare else {})
    enable(session.network, session.processor, session.config)
    groups = [images] if together else [[path] for path in images]
    for paths in groups:
        inputs = session.chat.inputs([load_image(path) for path in paths], prompt, max_new_tokens)
        answers = _Answers(models, inputs, session.processor.tokenizer, max_new_tokens)
        if as_json:
            scored = describe(answers.generate(routes=True), 0)
            record = {"format_version": FORMAT_VERSION, "images": list(map(str, paths)), "prompt": prompt}
            record["text"] = answers.texts["gated"]
            if compare:
                record |= {"ungated_text": answers.texts["ungated"], "diverges_at": answers.parting()}
            print_json(record | scored)
            continue
        if len(groups) > 1:
            typer.echo(f"== {printable(paths[0])}")
        if compare:
            with Live(get_renderable=answers.table, console=console()):
                answers.generate()
        elif scores:
            typer.echo(printable(describe(answers.generate(routes=True), 0)["text"]), nl=False)
        else:
            answers.generate(lambda piece: typer.echo(printable(piece), nl=False))
        typer.echo()


def _batch(
    session: Session,
    doubts: Doubts,
    scores: bool,
    inputs: list[Path],
    prompt: str,
    max_new_tokens: int,
    output: Path | None,
    batch_size: int,
    features: Path | None,
) -> None:
    """With no `output`, the records go to stdout."""
    requests = read_requests(inputs, prompt, max_new_tokens)
    method = Method(session.config)
    describer = doubts.describer if scores else None
    with ExitStack() as stack:
        if output and not is_stream(output):
            if os.path.exists(output):  # noqa: PTH110 (Path's raises for a name that is too long)
                require_writable(output, format=None, inputs=inputs)
            job = LongJob(session, output, batch_size, features, describer)
            settings = identity(session) | doubts.settings(session.model, scores)
            settings |= {"benchmark": None, "max_new_tokens": max_new_tokens, "crg": method.settings()}
            emit: Callable[[Record], object] = len
        else:  # Nothing can be resumed.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            job = LongJob(session, Path(folder, "answers.jsonl"), batch_size, features, describer)
            if job.team.size > 1:
                raise InputError("Several processes need an --output file, which they share.")
            settings, emit = {}, stack.enter_context(_printer(output))
        with job.opened(requests, settings):
            records = job.run(requests, {"crg": method}, emit)
    if job.team.leads:
        typer.echo(f"Answered {sum('error' not in record for record in records)} requests.", err=True)
    job.report_failures()


@contextmanager
def _printer(output: Path | None) -> Iterator[Callable[[Record], None]]:
    """What sends a record to a pipe or a device, or else to stdout."""
    if output is None:
        yield lambda record: print_json({"format_version": FORMAT_VERSION} | record)
        return
    with stream_to(output) as write:
        yield lambda record: write(as_lines([record]).encode())


class _Answers:
    """The answers of the gated model, and perhaps the ungated one, as they grow."""

    def __init__(self, models: dict[str, Any], inputs: Any, tokenizer: Any, max_new_tokens: int) -> None:
        self._models, self._inputs, self._tokenizer, self._limit = models, inputs, tokenizer, max_new_tokens
        self.texts = dict.fromkeys(models, "")
        self._complete = False

    def generate(self, show: Callable[[str], object] = len, routes: bool = False) -> Any:
        """Returns the gated model's output."""
        outputs: list[Any] = []
        for name, model in self._models.items():

            def add(piece: str, stream_end: bool = False, name: str = name) -> None:
                piece = piece if self.texts[name] else piece.lstrip()
                self.texts[name] += piece
                show(piece)

            streamer = TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
            streamer.on_finalized_text = add
            options = GREEDY | ({"output_routes": True} if routes and not outputs else {})
            outputs.append(
                model.generate(**self._inputs, **options, max_new_tokens=self._limit, streamer=streamer)
            )
        self._complete = True
        return outputs[0]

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

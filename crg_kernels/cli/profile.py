"""crg profile"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track
from rich.table import Column, Table

from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Prompt, Session
from crg_kernels.cli.terminal import AsJson, console, print_json, printable
from crg_kernels.inputs.chat import DEFAULT_PROMPT
from crg_kernels.inputs.images import load_image
from crg_kernels.io.outputs import Format, require_writable, write_file
from crg_kernels.profiling import profile as analysis

_NAMES = {
    "stock": "Stock generate, no CRG",
    "reference": "CRG in plain PyTorch",
    "ungated": "Our decoder, no CRG",
    "gated": "Our decoder, CRG",
}


@with_options(Session)
def profile(
    session: Session,
    image: Annotated[Path, typer.Argument(help="The photo to describe.")],
    prompt: Prompt = DEFAULT_PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each method, after one to warm up.")] = 3,
    trace: Annotated[
        Path | None, typer.Option(help="Write a Chrome trace of a gated run here.", dir_okay=False)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time gated decoding by phase, beside stock generate and the plain PyTorch reference."""
    if trace:
        require_writable(trace, Format.CHROME_TRACE)
    inputs = session.chat.inputs([load_image(image)], prompt, max_new_tokens)
    errors = console(stderr=True)
    # A refreshing bar would take turns with the timed code.
    bar = partial(track, description="Timing", console=errors, auto_refresh=False, transient=True)
    report, meter = analysis.profile(
        session.network,
        inputs,
        session.config,
        max_new_tokens=max_new_tokens,
        repeats=repeats,
        processor=session.processor,
        progress=bar if errors.is_terminal else iter,
    )
    (print_json if as_json else _show)(report)
    if trace:
        write_file(trace, json.dumps(analysis.chrome_trace(meter)), Format.CHROME_TRACE)


def _table(label: str, *figures: str) -> Table:
    return Table(label, *(Column(name, justify="right") for name in figures))


def _show(report: dict[str, Any]) -> None:
    methods = _table("Method", "ms/token", "vs stock", "First token, ms", "Peak MB")
    stock = report["methods"]["stock"]["ms_per_token"]
    for name, row in report["methods"].items():
        time, peak = row["ms_per_token"], row["peak_memory_mb"]
        first = f"{row['first_token_ms']:,.0f}"
        methods.add_row(
            _NAMES[name], f"{time:.1f}", f"{stock / time:.2f}x", first, f"{peak:,.0f}" if peak else "-"
        )
    phases = _table("Phase of a gated token", "ms", "Share")
    total = sum(report["phases_ms_per_token"].values())
    for name, time in report["phases_ms_per_token"].items():
        phases.add_row(name, f"{time:.2f}", f"{time / total:.0%}")
    gated, ungated = (report["methods"][name]["ms_per_token"] for name in ("gated", "ungated"))
    out = console()
    out.print(printable(f"{report['model']}, {report['dtype']}, {report['prompt_tokens']} prompt tokens"))
    out.print(f"{report['machine']['device']}; backend {report['backend']}; decoder {report['decoder']}")
    out.print(methods, phases)
    out.print(f"Gating costs {gated / ungated:.2f}x our ungated step.")
    out.print(f"It changed {report['share_changed']:.0%} of the tokens.")
    out.print(
        f"{report['sweeps_per_token']:.2f} sweeps over the weights per token, "
        f"at {report['weights_gb_per_s']:.1f} GB/s; "
        f"this machine's memory gave {report['ceiling_gb_per_s']:.1f} GB/s."
    )

"""crg profile"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track

from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Prompt, Session
from crg_kernels.cli.terminal import AsJson, console, print_json, show
from crg_kernels.defaults import DEFAULT_PROMPT
from crg_kernels.evaluation.tables import Grid
from crg_kernels.io.outputs import Format, require_writable, write_file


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
    """Time a method's decoding by phase, beside stock generate and the plain PyTorch reference."""
    from crg_kernels.inputs.images import load_image
    from crg_kernels.jobs.selection import title
    from crg_kernels.profiling import profile as analysis

    if trace:
        require_writable(trace, Format.CHROME_TRACE)
    config, photo = session.config(), load_image(image)
    chat = session.checkpoint.load([config], session.one_tile)
    inputs = chat.inputs([photo], prompt, max_new_tokens)
    errors = console(stderr=True)
    # A refreshing bar would take turns with the timed code.
    bar = partial(track, description="Timing", console=errors, auto_refresh=False, transient=True)
    report, meter = analysis.profile(
        chat.model,
        inputs,
        config,
        max_new_tokens=max_new_tokens,
        repeats=repeats,
        processor=chat.processor,
        progress=bar if errors.is_terminal else iter,
    )
    report["quantize"] = session.quantize
    if as_json:
        print_json(report)
    else:
        show(_blocks(report, title(config.method.name, config.method)))
    if trace:
        write_file(trace, json.dumps(analysis.chrome_trace(meter)), Format.CHROME_TRACE)


def _blocks(report: dict[str, Any], method_title: str) -> Iterator[Grid | str]:
    method, timings, phases = report["method"], report["methods"], report["phases_ms_per_token"]
    precision = report["dtype"] + (f" with {report['quantize']} weights" if report["quantize"] else "")
    yield f"{method_title} on {report['model']}, {precision}, {report['prompt_tokens']} prompt tokens"
    yield f"{report['machine']['device']}; backend {report['backend']}; decoder {report['decoder']}"
    names = {
        "stock": "Stock generate",
        "reference": f"Plain PyTorch, {method}",
        "ungated": "Our decoder, ungated",
        "gated": f"Our decoder, {method}",
    }
    per_token = {name: timing["ms_per_token"] for name, timing in timings.items()}
    rows = []
    for name, timing in timings.items():
        speed = [f"{per_token[name]:.1f}", f"{per_token['stock'] / per_token[name]:.2f}x"]
        peak = f"{timing['peak_memory_mb']:,.0f}" if timing["peak_memory_mb"] else "-"
        rows.append([names[name], *speed, f"{timing['first_token_ms']:,.0f}", peak])
    yield Grid(["Decoding", "ms/token", "vs stock", "First token, ms", "Peak MB"], rows)
    if report["prefill_in_fp32"]:
        yield f"This CPU is slow at {report['dtype']}, so all first tokens, stock's too, ran in fp32."
    rows = [[name, f"{time:.2f}", f"{time / sum(phases.values()):.0%}"] for name, time in phases.items()]
    yield Grid([f"Phase of a token under {method}", "ms", "Share"], rows)
    yield f"{method} costs {per_token['gated'] / per_token['ungated']:.2f}x our ungated step."
    yield f"It changed {report['share_changed']:.0%} of the tokens."
    yield (
        f"{report['sweeps_per_token']:.2f} sweeps over the weights per token, "
        f"at {report['weights_gb_per_s']:.1f} GB/s; "
        f"this machine's memory gave {report['ceiling_gb_per_s']:.1f} GB/s."
    )

"""The `crg` command. Each command imports what is slow to load in its body, so that --help does not."""

import typer

from crg_kernels.cli import doctor, evaluate, generate, inspect, profile, serve
from crg_kernels.cli.terminal import reporting_errors

app = typer.Typer(
    help="Causal Route Gating for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name, command in {
    "generate": generate.generate,
    "inspect": inspect.inspect,
    "eval": evaluate.evaluate,
    "score": evaluate.score,
    "tune": evaluate.tune,
    "calibrate": evaluate.calibrate,
    "agreement": evaluate.agreement,
    "profile": profile.profile,
    "serve": serve.serve,
    "doctor": doctor.doctor,
}.items():
    app.command(name)(reporting_errors(command))


def main() -> None:
    app(prog_name="crg")

"""The `crg` command."""

import typer

from crg_kernels.cli import doctor, generate, profile, serve
from crg_kernels.cli.terminal import reporting_errors

app = typer.Typer(
    help="Causal Route Gating for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, profile.profile, serve.serve, doctor.doctor):
    app.command()(reporting_errors(command))


def main() -> None:
    app(prog_name="crg")

"""What the commands that run methods on a benchmark share: a folder of answers and reports."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crg_kernels.cli.jobs import LongJob, identity
from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import as_json_text, printable
from crg_kernels.io.outputs import Format, make_folder, require_writable, write_file
from crg_kernels.io.stored import read_stored
from crg_kernels.jobs.method import Method, Request
from crg_kernels.profiling.machine import describe

if TYPE_CHECKING:
    from crg_kernels.evaluation.study import Study

FORMAT_VERSION = 1
Skip = Annotated[int, typer.Option(min=0, help="Leave out this many images first, such as those tuned on.")]
RandomControls = Annotated[bool, typer.Option(help="Run the random-head control of each gating method.")]


class Results:
    def __init__(
        self,
        session: Session,
        benchmark: str,
        folder: Path,
        max_new_tokens: int,
        batch_size: int,
        features: Path | None,
        spare_bytes: int = 0,
        report_name: str = "report",
    ) -> None:
        self._session = session
        self._json_path, self._markdown_path = folder / f"{report_name}.json", folder / f"{report_name}.md"
        self._settings = identity(session) | {"benchmark": benchmark, "max_new_tokens": max_new_tokens}
        make_folder(folder)
        require_writable(self._json_path, Format.REPORT)
        require_writable(self._markdown_path, Format.REPORT_MARKDOWN)
        self._job = LongJob(session, folder / "answers.jsonl", batch_size, features, spare_bytes=spare_bytes)
        self.team, self.run = self._job.team, self._job.run
        self.report_failures = self._job.report_failures

    def opened(
        self, study: "Study", methods: Mapping[str, Method], more: Sequence[Request] = ()
    ) -> AbstractContextManager[None]:
        """For the study's requests, and any `more` that the job will run."""
        self._settings |= _described(methods)
        requests = [*more, *study.requests]
        return self._job.opened(
            requests, self._settings, fitted_on=study.fitted_on, reported=self._reported()
        )

    def _reported(self) -> dict[str, Any]:
        """After a single run of release 0.1, only the report says which model answered."""
        if not self._json_path.is_file() or not self._json_path.stat().st_size:
            return {}
        settings = read_stored(self._json_path, FORMAT_VERSION)["settings"]
        names = ("model", "revision", "dtype", "one_tile", "benchmark", "max_new_tokens")
        return {name: settings[name] for name in names} if "revision" in settings else {}

    def compare(self, study: "Study", methods: Mapping[str, Method], random_heads: bool) -> dict[str, Any]:
        """Run the methods and their controls. Only the leading process gets the comparison."""
        ledger = self._job.ledger

        def with_controls() -> dict[str, Method]:
            ledger.add_settings(_described(methods))
            found = (
                study.random_controls(lambda: self._job.job, methods, ledger.settings())
                if random_heads
                else {}
            )
            ledger.add_settings(_described(found))
            return {**methods, **found}

        everything = self.team.from_leader(with_controls)
        self._settings |= _described(everything)
        records = self.run(study.requests, everything)
        return study.compare(records, list(everything)) if self.team.leads else {}

    def save(
        self,
        found: Mapping[str, Any],
        settings: Mapping[str, Any],
        blocks: Callable[[Any], Iterator[Any]],
    ) -> dict[str, Any]:
        """Write the report as JSON and as Markdown, and return it."""
        from crg_kernels.evaluation.tables import markdown

        report = {"format_version": FORMAT_VERSION, "benchmark": self._settings["benchmark"], **found}
        report |= {
            "settings": {**self._settings, **settings},
            "machine": describe(self._session.torch_device),
        }
        answers = self._job.ledger.path
        write_file(self._json_path, as_json_text(report, indent=1), Format.REPORT, like=answers)
        details = [
            f"Settings: {as_json_text(report['settings'])}",
            f"Machine: {as_json_text(report['machine'])}",
        ]
        text = printable(markdown([*blocks(report), *details]))
        write_file(self._markdown_path, text, Format.REPORT_MARKDOWN, like=answers)
        return report


def _described(methods: Mapping[str, Method]) -> dict[str, Any]:
    return {name: method.settings() for name, method in methods.items()}

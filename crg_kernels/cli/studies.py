"""What the commands that run methods on a benchmark share: a folder of answers and reports."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crg_kernels.analysis.machine import describe
from crg_kernels.batching.method import Method, Request
from crg_kernels.cli.jobs import LongJob, identity
from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import as_json_text, printable
from crg_kernels.inputs.stored import write_atomically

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
    ) -> None:
        self._session, self._folder = session, folder
        self._settings = identity(session) | {"benchmark": benchmark, "max_new_tokens": max_new_tokens}
        self._job = LongJob(session, folder / "answers.jsonl", batch_size, features, spare_bytes=spare_bytes)
        self.team, self.run = self._job.team, self._job.run

    def opened(
        self, requests: Sequence[Request], methods: Mapping[str, Method]
    ) -> AbstractContextManager[None]:
        self._settings |= _described(methods)
        return self._job.opened(requests, self._settings)

    def compare(self, study: "Study", methods: Mapping[str, Method], random_heads: bool) -> dict[str, Any]:
        """Run the methods and their controls. Only the leading process gets the comparison."""
        journal = self._job.journal

        def with_controls() -> dict[str, Method]:
            journal.require(_described(methods))
            found = (
                study.random_controls(lambda: self._job.job, methods, journal.settings())
                if random_heads
                else {}
            )
            journal.resume(_described({**methods, **found}))
            return {**methods, **found}

        everything = self.team.from_leader(with_controls)
        self._settings |= _described(everything)
        records = self.run(study.requests, everything)
        return study.compare(records, list(everything)) if self.team.leads else {}

    def save(
        self,
        name: str,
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
        write_atomically(self._folder / f"{name}.json", as_json_text(report, indent=1))
        details = [
            f"Settings: {as_json_text(report['settings'])}",
            f"Machine: {as_json_text(report['machine'])}",
        ]
        write_atomically(self._folder / f"{name}.md", printable(markdown([*blocks(report), *details])))
        return report


def _described(methods: Mapping[str, Method]) -> dict[str, Any]:
    return {name: method.settings() for name, method in methods.items()}

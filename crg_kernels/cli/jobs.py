"""What the long commands share: batches, a progress bar, several processes, and resuming."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import console
from crg_kernels.errors import InputError
from crg_kernels.jobs.answers import Describe
from crg_kernels.jobs.identity import model_settings
from crg_kernels.jobs.job import Job, grouped
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.ledger import Ledger
from crg_kernels.jobs.method import Method, Request, RequestId
from crg_kernels.jobs.team import Team
from crg_kernels.models.prefill import Prefiller

BATCH_SIZE = 16
BatchSize = Annotated[int, typer.Option(min=1, help="Requests decoded together.")]
FeatureFolder = Annotated[
    Path | None, typer.Option(help="Keep image features in this folder, for later runs.", file_okay=False)
]


def identity(session: Session) -> Record:
    return model_settings(session.model, session.architecture, session.torch_dtype, session.one_tile)


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


class LongJob:
    """The model loads only if there is something left to do."""

    def __init__(
        self,
        session: Session,
        output: Path,
        batch_size: int,
        features: Path | None,
        describer: Callable[[Session], Describe] | None = None,
        spare_bytes: int = 0,
    ) -> None:
        self._session, self._options = session, (features, batch_size, describer, spare_bytes)
        self.ledger, self.team = Ledger(output), Team()
        self._failures: dict[RequestId, str] = {}

    @cached_property
    def job(self) -> Job:
        features, batch_size, describer, spare_bytes = self._options
        describe = describer(self._session) if describer else None
        return Job(Prefiller(self._session.chat, features), batch_size, describe, spare_bytes)

    @contextmanager
    def opened(self, requests: Sequence[Request], settings: Record, **options: Any) -> Iterator[None]:
        """The arguments are those of `Ledger.resumed`."""
        with ExitStack() as stack:
            resumed = self.ledger.resumed(requests, settings, **options)
            self.team.from_leader(lambda: stack.enter_context(resumed))
            yield

    def run(
        self,
        requests: Sequence[Request],
        methods: Mapping[str, Method],
        emit: Callable[[Record], object] = len,
    ) -> list[Record]:
        """Returns the requests' results, whichever run or process made them. `emit` sees the new ones."""
        done = self.team.from_leader(lambda: {(x["id"], x["method"]) for x in self.ledger.records()})
        left = [x for x in requests if any((x.id, name) not in done for name in methods)]
        share = [
            x for group in grouped(left, lambda x: x.images)[self.team.rank :: self.team.size] for x in group
        ]
        if share:
            save = self.ledger.recorder(share)
            batches = self.job.run(share, methods, done)
            count = sum((request.id, name) not in done for request in share for name in methods)
            earlier = len(requests) * len(methods) - count if self.team.size == 1 else 0
            with progress_bar(
                f"Process {self.team.rank}" if self.team.size > 1 else "Answering", earlier + count, earlier
            ) as advance:
                for records in batches:
                    for record in save(records):
                        emit(record)
                    advance(len(records))
        self.team.wait()
        ids = {request.id for request in requests}
        results = [x for x in self.ledger.records() if x["id"] in ids and x["method"] in methods]
        self._failures |= {record["id"]: record["error"] for record in results if "error" in record}
        return results

    def report_failures(self) -> None:
        """For the end of a command, so that its exit status tells of them."""
        if self._failures and self.team.leads:
            first = next(iter(self._failures.values()))
            raise InputError(
                f"Of the requests, {len(self._failures)} failed, and are recorded. The first: {first}"
            )

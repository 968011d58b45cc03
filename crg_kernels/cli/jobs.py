"""What the long commands share: batches, a progress bar, several processes, and resuming."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from crg_kernels.batching.answers import Describe
from crg_kernels.batching.identity import model_settings
from crg_kernels.batching.job import Job, grouped, require_same_requests
from crg_kernels.batching.journal import Journal, Record
from crg_kernels.batching.method import Method, Request
from crg_kernels.batching.prefill import Prefiller
from crg_kernels.batching.team import Team
from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import console
from crg_kernels.errors import InputError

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
        self.journal, self.team = Journal(output), Team()

    @cached_property
    def job(self) -> Job:
        features, batch_size, describer, spare_bytes = self._options
        describe = describer(self._session) if describer else None
        return Job(Prefiller(self._session.chat, features), batch_size, describe, spare_bytes)

    @contextmanager
    def opened(self, requests: Sequence[Request], settings: Record) -> Iterator[None]:
        with ExitStack() as stack:

            def begin() -> None:
                try:
                    stack.enter_context(self.journal.owned())
                    self.journal.require(settings)
                    require_same_requests(self.journal.read(), requests, self.journal.path)
                    self.journal.resume(settings)
                except OSError as error:
                    raise InputError(f"Cannot write {self.journal.path}: {error.strerror}.") from error

            self.team.from_leader(begin)
            yield

    def run(
        self,
        requests: Sequence[Request],
        methods: Mapping[str, Method],
        emit: Callable[[Record], object] = len,
    ) -> list[Record]:
        """Returns the requests' results, whichever run or process made them. `emit` sees the new ones."""
        done = self.team.from_leader(lambda: {(x["id"], x["method"]) for x in self.journal.read()})
        left = [x for x in requests if any((x.id, name) not in done for name in methods)]
        share = [
            x for group in grouped(left, lambda x: x.images)[self.team.rank :: self.team.size] for x in group
        ]
        if share:
            batches = self.job.run(share, methods, done)
            count = sum((request.id, name) not in done for request in share for name in methods)
            earlier = len(requests) * len(methods) - count if self.team.size == 1 else 0
            with progress_bar(
                f"Process {self.team.rank}" if self.team.size > 1 else "Answering", earlier + count, earlier
            ) as advance:
                for records in batches:
                    self.journal.append(records)
                    advance(len(records))
                    for record in records:
                        emit(record)
        self.team.wait()
        ids = {request.id for request in requests}
        return [
            record for record in self.journal.read() if record["id"] in ids and record["method"] in methods
        ]

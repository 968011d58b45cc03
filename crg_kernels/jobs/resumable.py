"""A job whose results are kept in a file, which several processes may share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from crg_kernels.config import CRGConfig
from crg_kernels.defaults import BATCH_SIZE
from crg_kernels.errors import InputError
from crg_kernels.hf.loading import Checkpoint
from crg_kernels.inputs.chat import Chat, require_processor
from crg_kernels.jobs.identity import Settings, model_settings
from crg_kernels.jobs.job import Describe, Job, grouped
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.ledger import Ledger
from crg_kernels.jobs.requests import Request
from crg_kernels.jobs.selection import description
from crg_kernels.jobs.team import Team
from crg_kernels.models.anatomy import unwrap
from crg_kernels.models.prefill import Prefiller

Configs = Mapping[str, CRGConfig]  # By label.


@dataclass
class ResumableJob:
    """`model` is a loaded one, or a `Checkpoint` that loads only if there is something left to do."""

    model: Any
    processor: Any
    output: Path
    one_tile: bool = False
    batch_size: int = BATCH_SIZE
    features: str | Path | None = None
    spare_bytes: int = 0
    describer: Callable[[Chat], Describe] | None = None
    inquires: bool = False  # Whether the model is asked about the things in its answers.

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise InputError(f"batch_size must be a whole number from 1, not {self.batch_size!r}.")
        if not isinstance(self.model, Checkpoint):
            self.model = unwrap(self.model)
            require_processor(self.processor)
        self.ledger, self.team = Ledger(self.output), Team()
        self._job: Job | None = None

    def model_settings(self) -> Settings:
        return model_settings(self.model, self.processor, self.one_tile)

    def loaded(self, configs: Configs) -> Job:
        if self._job is None:
            chat = chat_of(self.model, self.processor, configs, self.one_tile)
            prefiller = Prefiller(chat, Path(self.features) if self.features else None)
            describe = self.describer(chat) if self.describer else None
            self._job = Job(prefiller, self.batch_size, describe, self.spare_bytes, self.inquires)
        return self._job

    @contextmanager
    def opened(
        self, requests: Sequence[Request], configs: Configs, settings: Settings, **options: Any
    ) -> Iterator[None]:
        """The options are those of `Ledger.resumed`."""
        with ExitStack() as stack:
            resumed = self.ledger.resumed(requests, settings | {"methods": descriptions(configs)}, **options)
            self.team.from_leader(lambda: stack.enter_context(resumed))
            yield

    def run(
        self,
        requests: Sequence[Request],
        configs: Configs,
        on_record: Callable[[Record], object] | None = None,
    ) -> list[Record]:
        """Returns the requests' results, whichever run or process made them. `on_record` sees new ones."""
        team = self.team
        done = team.from_leader(lambda: {(x["id"], x["method"]) for x in self.ledger.records()})
        left = [x for x in requests if any((x.id, label) not in done for label in configs)]
        groups = grouped(left, lambda request: request.images)[team.rank :: team.size]
        if share := [request for group in groups for request in group]:
            append, job = self.ledger.recorder(share), self.loaded(configs)
            count = sum((request.id, label) not in done for request in share for label in configs)
            title = f"Process {team.rank}" if team.size > 1 else "Answering"

            def save(records: list[Record]) -> None:
                for record in append(records):
                    if on_record:
                        on_record(record)
                bar.update(len(records))

            with tqdm(desc=title, total=count, unit="answer", mininterval=1) as bar:
                job.run(share, configs, save, done)
        team.wait()
        ids = {request.id for request in requests}
        return [x for x in self.ledger.records() if x["id"] in ids and x["method"] in configs]


def chat_of(model: Any, processor: Any, configs: Configs, one_tile: bool) -> Chat:
    if isinstance(model, Checkpoint):
        return model.load(configs.values(), one_tile)
    return Chat(model, processor, one_tile)


def descriptions(configs: Configs) -> Settings:
    return {label: description(config.method) for label, config in configs.items()}

"""A folder with a study's answers and its report."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict

from crg_kernels.evaluation import controls
from crg_kernels.evaluation.study import Study, changed_share
from crg_kernels.evaluation.tables import Grid, Report, markdown
from crg_kernels.io.outputs import Format, make_folder, require_writable, write_file
from crg_kernels.io.stored import read_stored
from crg_kernels.io.text import as_json_text, printable
from crg_kernels.jobs.identity import Settings
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.requests import Request
from crg_kernels.jobs.resumable import Configs, ResumableJob, descriptions
from crg_kernels.methods import Method, RandomHeads
from crg_kernels.profiling import machine

REPORT_VERSION = 2
ANSWERS = "answers.jsonl"


class Results:
    """The folder is that of the job's output."""

    def __init__(self, job: ResumableJob, study: Study, report_name: str = "report") -> None:
        self._job, self._study = job, study
        self._json_path = job.output.with_name(f"{report_name}.json")
        self._markdown_path = job.output.with_name(f"{report_name}.md")
        self._settings = job.model_settings() | {
            "benchmark": study.name,
            "max_new_tokens": study.max_new_tokens,
        }
        self._methods: Settings = {}
        make_folder(job.output.parent)
        require_writable(self._json_path, Format.REPORT)
        require_writable(self._markdown_path, Format.REPORT_MARKDOWN)

    def opened(self, configs: Configs, more: Sequence[Request] = ()) -> AbstractContextManager[None]:
        """For the study's requests, and any `more` that the job will run."""
        self._methods = descriptions(configs)
        pilot_ids = {request.id for request in self._study.pilot()}
        return self._job.opened(
            [*more, *self._study.requests],
            configs,
            self._settings,
            fitted_on=lambda label: pilot_ids if label.startswith(controls.RANDOM_HEADS) else (),
            reported=self._reported(),
        )

    def _reported(self) -> Settings:
        """After a single run of release 0.1, only the report says which model answered."""
        if not self._json_path.is_file() or not self._json_path.stat().st_size:
            return {}
        settings = read_stored(self._json_path, 1, REPORT_VERSION)["settings"]
        names = ("model", "revision", "dtype", "one_tile", "benchmark", "max_new_tokens")
        return {name: settings[name] for name in names} if "revision" in settings else {}

    def compare(self, configs: Configs, random_heads: bool) -> Report:
        """Run the methods and their controls. Only the leading process gets the comparison."""
        job = self._job

        def prepare() -> dict[str, RandomHeads]:
            job.ledger.add_methods(descriptions(configs))
            gating = [
                label for label, x in configs.items() if random_heads and controls.has_control(x.method)
            ]
            return {label: self._control(label, configs) for label in gating}

        everything = dict(configs)
        for label, control in job.team.from_leader(prepare).items():
            everything[controls.RANDOM_HEADS + label] = configs[label].with_method(control)
        self._methods = descriptions(everything)
        job.team.from_leader(lambda: job.ledger.add_methods(self._methods))
        records = job.run(self._study.requests, everything)
        return self._study.compare(records, everything) if job.team.leads else {}

    def _control(self, label: str, configs: Configs) -> RandomHeads:
        """The random heads of an earlier run, or else ones that are matched on the first images."""
        if earlier := self._job.ledger.settings()["methods"].get(controls.RANDOM_HEADS + label):
            return RandomHeads(**{name: earlier[name] for name in RandomHeads.setting_names()})

        def changed_by(method: Method) -> float:
            records: list[Record] = []
            pilot = {label: configs[label].with_method(method)}
            self._job.loaded(configs).run(self._study.pilot(), pilot, records.extend)
            return changed_share(records)

        return controls.matched_heads(configs[label].method, self._study.benchmark.sources.seed, changed_by)

    def save(
        self, found: Report, settings: Settings, blocks: Callable[[Report], Iterable[Grid | str]]
    ) -> Report:
        """Write the report as JSON and as Markdown, and return it."""
        sources = asdict(self._study.benchmark.sources)
        del sources["judge_url"]  # It may hold a password.
        del sources["verdicts"], sources["drawings"]
        report = {"format_version": REPORT_VERSION, "benchmark": self._study.name, **found}
        report["settings"] = self._methods | self._settings | sources | settings
        report["machine"] = machine.describe(self._job.model.device)
        write_file(self._json_path, as_json_text(report, indent=1), Format.REPORT, like=self._job.output)
        details = [f"{name.title()}: {as_json_text(report[name])}" for name in ("settings", "machine")]
        text = printable(markdown([*blocks(report), *details]))
        write_file(self._markdown_path, text, Format.REPORT_MARKDOWN, like=self._job.output)
        return report

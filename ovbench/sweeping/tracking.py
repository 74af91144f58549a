"""Logs each case to ClearML once: its settings, its figures and its files."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.results.store import Record
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.processes import TimeLimit
from ovbench.system.scratch import scratch_folder

_SECONDS_TO_START, _SECONDS_FOR_A_CASE = 25, 15
_CASES_AT_ONCE = 8
_FIGURES = ("latency_ms", "tokens_per_s", "speedup", "perplexity", "kl_divergence", "score", "peak_rss_mb")


class Tracker:
    """One that fails costs no result and one wait. The next run of the sweep logs what is missing."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("clearml"):
            raise InputError("--clearml needs ClearML. In ovbench's clone, run `pip install '.[clearml]'`.")
        self._has_answered = self._has_failed = False

    def track(self, records: Sequence[Record]) -> None:
        new = [
            record
            for record in records
            if record.result.status != "skipped" and not _mark_of(record).exists()
        ]
        rows = make_rows(records) if new and not self._has_failed else []
        while new and not self._has_failed:
            count = _CASES_AT_ONCE if self._has_answered else 1
            cases, new = new[:count], new[count:]
            self._send([(case, [row for row in rows if row.result == case.shown_path]) for case in cases])

    def _send(self, cases: Sequence[tuple[Record, list[Row]]]) -> None:
        seconds = _SECONDS_TO_START + _SECONDS_FOR_A_CASE * len(cases)
        try:
            # ClearML itself would try again for hours.
            with TimeLimit(seconds, f"Its server did not answer within {seconds} s.").running():
                call_in_child(_log, cases)
            self._has_answered = True
        except OvbenchError as error:
            self._has_failed = True
            warn(f"ClearML gets no more cases now. {error} The same command sends what it lacks.")


class _NothingAutomatic(dict[str, bool]):
    """With plain False, ClearML would still upload the uncommitted changes of the repository around us."""

    def get(self, *_: object) -> bool:
        return False


def _mark_of(record: Record) -> Path:
    return record.path.with_suffix(".clearml")


def _log(cases: Sequence[tuple[Record, list[Row]]]) -> None:
    from clearml import Task
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # That check would report to ClearML's makers.
    Task._report_subprocess_enabled = False  # Such a process would outlive a time limit.
    for record, rows in cases:
        result, labels = record.result, record.result.labels
        assert labels
        task = Task.init(
            project_name=labels.project or "ovbench",
            task_name=" ".join(filter(None, (labels.run, result.case.model, record.path.stem))),
            task_type=Task.TaskTypes.testing,
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks=_NothingAutomatic(),
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
        task.connect(
            result.case.model_dump(exclude={"extra_args"}) | {"machine": result.machine.label}, name="case"
        )
        for row in rows:
            subject = " ".join(filter(None, (row.phase, row.task, row.metric)))
            for key in (key for key in _FIGURES if row.get(key) is not None):
                task.get_logger().report_single_value(f"{subject} {key}", row.get(key))
        with scratch_folder() as scratch:  # An older file may hold samples of the user's text. This has none.
            (copy := Record(scratch / record.path.name, result)).save()
            for path in filter(Path.exists, (copy.path, record.path.with_suffix(".bash"))):
                task.upload_artifact(path.name, path, wait_on_upload=True)
        if result.status == "failed":
            task.add_tags(["failed", rows[0].cause])
        task.close()
        _mark_of(record).write_text(task.id)

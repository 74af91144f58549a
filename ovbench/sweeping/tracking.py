"""Logs each case to ClearML once: its settings, its figures and its files."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ovbench.errors import InputError, OvbenchError
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.results.store import Record
from ovbench.system.child import call_in_child
from ovbench.system.console import warn

_FIGURES = ("latency_ms", "tokens_per_s", "speedup", "perplexity", "kl_divergence", "score", "peak_rss_mb")


def require_clearml() -> None:
    if not importlib.util.find_spec("clearml"):
        raise InputError("--clearml needs ClearML. In ovbench's clone, run `pip install '.[clearml]'`.")


def track(records: Sequence[Record]) -> None:
    """A tracker that fails costs no result, and the next run of the sweep logs what is missing."""
    new = [
        record for record in records if record.result.status != "skipped" and not _mark_of(record).exists()
    ]
    if new:
        rows = make_rows(records)
        try:
            call_in_child(
                _log,
                [(record, [row for row in rows if row["result"] == record.shown_path]) for record in new],
            )
        except OvbenchError as error:
            warn(f"ClearML did not get every case. {error}")


def _mark_of(record: Record) -> Path:
    return record.path.with_suffix(".clearml")


def _log(cases: Sequence[tuple[Record, list[Row]]]) -> None:
    from clearml import Task
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # That check would report to ClearML's makers.
    for record, rows in cases:
        result, labels = record.result, record.result.labels
        assert labels
        task = Task.init(
            project_name=labels.project or "ovbench",
            task_name=" ".join(filter(None, (labels.run, result.case.model, record.path.stem))),
            task_type=Task.TaskTypes.testing,
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks=False,
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
        task.connect(
            result.case.model_dump(exclude={"extra_args"}) | {"machine": result.machine.label}, name="case"
        )
        for row in rows:
            subject = " ".join(filter(None, (row["phase"], row["task"], row["metric"])))
            for key in (key for key in _FIGURES if row[key] is not None):
                task.get_logger().report_single_value(f"{subject} {key}", row[key])
        for path in (record.path, record.path.with_suffix(".bash")):
            if path.exists():
                task.upload_artifact(path.name, path, wait_on_upload=True)
        if result.status == "failed":
            task.add_tags(["failed", rows[0]["cause"]])
        task.close()
        _mark_of(record).write_text(task.id)

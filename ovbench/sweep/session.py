"""The work of `ovbench sweep`: plan, skip what is done, and hand the rest to an executor."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.console import say
from ovbench.errors import InputError, require_choice
from ovbench.options import RunOptions, parse_options
from ovbench.results.store import Record, RunFolder
from ovbench.sweep.journal import Journal
from ovbench.sweep.matrix import Axes
from ovbench.sweep.plan import Entry, Plan, groups_of, make_plan, skip_reason
from ovbench.sweep.steps import Build, Measure, steps_for
from ovbench.sweep.work import Workplace, ended


@dataclass(frozen=True)
class SweepOptions:
    results: Path
    out: Path
    executor: str = "local"
    address: str | None = None
    retry_failed: bool = False
    clearml: bool = False
    trust_remote_code: bool = False


def open_sweep(
    file: str | os.PathLike[str],
    *,
    results: str | os.PathLike[str] = "results",
    out: str | os.PathLike[str] = "models",
    sockets: Any = None,
    threads: Any = None,
    time_limit: float | None = None,
    delete_variants: bool = False,
    **switches: Any,
) -> tuple[Plan, SweepOptions]:
    """Flags replace what the file says."""
    for name in switches:
        require_choice("option", name, SweepOptions.__dataclass_fields__)
    options = SweepOptions(Path(results), Path(out), **switches)
    require_choice("executor", options.executor, ("local", "ray"))
    if options.address and options.executor != "ray":
        raise InputError("--address names a Ray cluster. Add --executor ray.")
    given = parse_options(RunOptions, {"sockets": sockets, "threads": threads, "time_limit": time_limit})
    plan = make_plan(os.fspath(file), options.out, Axes(sockets=given.sockets, threads=given.threads))
    changed = {
        key: value
        for key, value in (("time_limit", given.time_limit), ("delete_variants", delete_variants))
        if value
    }
    return replace(plan, settings=plan.settings.model_copy(update=changed)), options


def is_done(record: Record | None, retry_failed: bool) -> bool:
    """A case that the plan skipped is judged anew each time, as the machine may be another."""
    if record is None or (record.result.status == "skipped" and not record.result.subject.fingerprint):
        return False
    return not (retry_failed and record.result.status == "failed")


def run_sweep(plan: Plan, options: SweepOptions) -> list[Record]:
    journal, is_local = Journal(options.results, plan.name), not options.address
    track = _tracker(options)
    with journal.writing():
        open_cases = [
            entry
            for entry in plan.entries
            if not is_done(journal.records.get(entry.key), options.retry_failed)
        ]
        reasons = {entry.key: skip_reason(entry, on_this_machine=is_local) for entry in open_cases}
        _record_skips([entry for entry in open_cases if reasons[entry.key]], reasons, plan, journal)
        pending = [entry for entry in open_cases if not reasons[entry.key]]
        skipped, done = len(open_cases) - len(pending), len(plan.entries) - len(open_cases)
        say(
            f"{len(plan.entries):,} cases: {done:,} done before, {skipped:,} skipped, {len(pending):,} to "
            "run."
        )
        left = len(pending)

        def publish(attempt: RunFolder) -> None:
            nonlocal left
            records = journal.publish(attempt)
            left -= len(records)
            say(f"{len(pending) - left:,} of {len(pending):,} cases are done.")
            track(records)

        workplace = Workplace(plan.settings, options.out, options.results, options.trust_remote_code)
        if pending and options.executor == "ray":
            from ovbench.sweep.ray_executor import run_on_ray

            run_on_ray(groups_of(pending), workplace, journal, publish, options.address)
        else:
            _run_here(groups_of(pending), workplace, journal, publish)
        if (
            is_local and plan.settings.delete_variants
        ):  # A kill may have come between a case and its deletion.
            for model, variant in {
                (entry.model.name, name) for entry in plan.entries for name in entry.builds
            }:
                workplace.delete(model, variant)
        records = [journal.records[entry.key] for entry in plan.entries]
        track(records)
    say(f"Results and scripts are in {journal.folder}.")
    return records


def _record_skips(
    entries: Sequence[Entry], reasons: dict[str, str | None], plan: Plan, journal: Journal
) -> None:
    known = {key: record.result.reason for key, record in journal.records.items()}
    if new := [entry for entry in entries if known.get(entry.key) != reasons[entry.key]]:
        attempt = journal.new_attempt()
        for entry in new:
            ended(entry, plan.settings, attempt, "skipped", reasons[entry.key]).save()
        journal.publish(attempt)


def _run_here(
    models: dict[str, list[list[Entry]]],
    workplace: Workplace,
    journal: Journal,
    publish: Callable[[RunFolder], None],
) -> None:
    for groups in models.values():
        unbuilt: dict[str, str] = {}
        for step in steps_for(groups, deleting=workplace.settings.delete_variants):
            if isinstance(step, Build):
                name = step.entry.variants.name
                if name not in unbuilt and (reason := workplace.build(step.entry)):
                    unbuilt[name] = reason
            elif isinstance(step, Measure):
                attempt = journal.new_attempt()
                workplace.run(step.group, unbuilt, attempt)
                publish(attempt)
            else:
                workplace.delete(step.model, step.variant)


def _tracker(options: SweepOptions) -> Callable[[Sequence[Record]], None]:
    if not options.clearml:
        return lambda _: None
    from ovbench.sweep.tracking import require_clearml, track

    require_clearml()
    return track

"""The work of `ovbench sweep`: plan, skip what is done, and hand the rest to an executor."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ovbench.bench.request import Request
from ovbench.results.store import Record, RunFolder
from ovbench.sweeping.journal import Journal
from ovbench.sweeping.plan import Entry, Plan, groups_of, make_plan
from ovbench.sweeping.steps import Measure, steps_for
from ovbench.sweeping.worker import SweepWorker
from ovbench.system.console import say
from ovbench.system.errors import InputError, OvbenchError, Skipped, require_choice, require_keywords

_FLAGS = ("time_limit", "out", "results", "force", "trust_remote_code")


@dataclass(frozen=True)
class SweepOptions:
    executor: str = "local"
    address: str | None = None
    retry_failed: bool = False
    clearml: bool = False


def open_sweep(
    file: str | os.PathLike[str], *, delete_variants: bool = False, **keywords: Any
) -> tuple[Plan, SweepOptions]:
    """Flags replace what the file says."""
    fields = SweepOptions.__dataclass_fields__
    require_keywords(keywords, [*fields, *_FLAGS, "sockets", "threads"])
    options = SweepOptions(**{name: keywords.pop(name) for name in fields if name in keywords})
    options = replace(options, executor=require_choice("executor", options.executor, ("local", "ray")))
    if options.address and options.executor != "ray":
        raise InputError("--address names a Ray cluster. Add --executor ray.")
    given = Request.of(keywords, times=True)
    axes = {name: values for name in ("sockets", "threads") if (values := getattr(given.measures, name))}
    flags = {name: value for name, value in (*given.measures, *given.building) if name in _FLAGS and value}
    plan = make_plan(os.fspath(file), axes, flags)
    if delete_variants:
        plan = replace(plan, settings=plan.settings.model_copy(update={"delete_variants": True}))
    return plan, options


def run_sweep(plan: Plan, options: SweepOptions) -> list[Record]:
    journal, is_local = Journal(plan), not options.address
    track = _tracker(options)
    with journal.writing():
        keys = journal.open_keys(options.retry_failed, on_this_machine=is_local)
        open_cases = [entry for entry in plan.entries if entry.key in keys]
        reasons = {entry.key: entry.skip_reason(on_this_machine=is_local) for entry in open_cases}
        pending = [entry for entry in open_cases if not reasons[entry.key]]
        worker = SweepWorker(
            plan.settings,
            plan.keywords,
            {entry.key: journal.inputs.hashes_of(entry) for entry in pending},
            plan.defaults,
        )
        if is_local:  # Other machines have files and variants of their own.
            journal.inputs.require_texts(pending)
            worker.require_matches(pending)
        _record_skips([entry for entry in open_cases if reasons[entry.key]], reasons, worker, journal)
        skipped, done = len(open_cases) - len(pending), len(plan.entries) - len(open_cases)
        say(
            f"{len(plan.entries):,} cases: {done:,} done before, "
            f"{skipped:,} skipped, {len(pending):,} to run."
        )
        left = len(pending)

        def publish(attempt: RunFolder) -> None:
            nonlocal left
            records = journal.publish(attempt)
            left -= len(records)
            say(f"{len(pending) - left:,} of {len(pending):,} cases are done.")
            track(records)

        if pending and options.executor == "ray":
            from ovbench.sweeping.ray_executor import run_on_ray

            run_on_ray(groups_of(pending), worker, journal, publish, options.address)
        else:
            _run_here(groups_of(pending), worker, journal, publish)
        if is_local and plan.settings.delete_variants:  # A kill may have come before a deletion.
            for built in {(entry.model.name, name) for entry in plan.entries for name in entry.builds}:
                worker.delete(*built)
        records = [journal.records[entry.key] for entry in plan.entries]
        track(records)
    say(f"Results and scripts are in {journal.folder}.")
    return records


def _record_skips(
    entries: Sequence[Entry], reasons: dict[str, str | None], worker: SweepWorker, journal: Journal
) -> None:
    known = {key: record.result.reason for key, record in journal.records.items()}
    if new := [entry for entry in entries if known.get(entry.key) != reasons[entry.key]]:
        attempt = journal.new_attempt()
        for entry in new:
            worker.ended(entry, attempt, Skipped(str(reasons[entry.key]))).save()
        journal.publish(attempt)


def _run_here(
    models: dict[str, list[list[Entry]]],
    worker: SweepWorker,
    journal: Journal,
    publish: Callable[[RunFolder], None],
) -> None:
    for groups in models.values():
        unbuilt: dict[str, OvbenchError] = {}
        for step in steps_for(groups, deleting=worker.settings.delete_variants):
            attempt = journal.new_attempt() if isinstance(step, Measure) else None
            unbuilt |= worker.perform(step, unbuilt, attempt)
            if attempt:
                publish(attempt)


def _tracker(options: SweepOptions) -> Callable[[Sequence[Record]], None]:
    if not options.clearml:
        return lambda _: None
    from ovbench.sweeping.tracking import Tracker

    return Tracker().track

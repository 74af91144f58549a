"""A sweep before it runs: its rows, what it will build, its coverage, and the same cases as one script."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.console import format_bytes, printable
from ovbench.machine import free_disk
from ovbench.options import as_overrides
from ovbench.report.columns import Column, Section, distinct, shown, tabulate
from ovbench.results.rows import ROW_KEYS, Row
from ovbench.runtime.variant import is_variant
from ovbench.sweep.journal import Journal
from ovbench.sweep.matrix import RUN_FLAGS
from ovbench.sweep.plan import Entry, Plan, groups_of, skip_reason
from ovbench.sweep.session import SweepOptions, is_done
from ovbench.sweep.sizes import Sizes

_TITLES = {"kv_dtype": "KV", "context": "in", "new_tokens": "out"}
_AXES = tuple(flag for flag in RUN_FLAGS if flag != "rounds")
_PACKED_SHARE = 1.55  # Bytes for each kept weight, in the sparse kernel's copy.


def planned_rows(plan: Plan, options: SweepOptions) -> list[Row]:
    """A variant counts at the first case that needs it."""
    journal, rows = Journal(options.results, plan.name), []
    seen: set[tuple[str, str]] = set()
    journal.read()
    shared = dict.fromkeys(ROW_KEYS) | {"project": plan.settings.project, "label": plan.settings.run}
    for entry in plan.entries:
        point, earlier = entry.point, journal.records.get(entry.key)
        row = shared | {key: getattr(point, key) for key in _AXES}
        row |= {"model": entry.model.name, "variant": entry.variants.name, "synthetic": entry.model.synthetic}
        row["phase"] = "quality" if point.evaluation else None
        if earlier and is_done(earlier, options.retry_failed):
            row |= {"status": earlier.result.status, "reason": earlier.result.reason}
        elif reason := skip_reason(entry, on_this_machine=not options.address):
            row |= {"status": "skipped", "reason": reason}
        else:
            new = dict(_needs(entry, options.out, seen))
            known = list(filter(None, new.values()))
            row |= {
                "status": "planned",
                "builds": ", ".join(new) or None,
                "build_bytes": sum(known) if known else None,
            }
        rows.append(row)
    return rows


def _needs(entry: Entry, models: Path, seen: set[tuple[str, str]]) -> Iterator[tuple[str, int | None]]:
    for part in entry.variants.parts if entry.builds else ():
        packed = (
            [f"{part.name}/graphs/sparse"] if entry.point.kernel == "sparse" and part.recipe.prune else []
        )
        for name in (part.name, *packed):
            if (entry.model.name, name) in seen:
                continue
            seen.add((entry.model.name, name))
            folder, sizes = models / entry.model.name / name, Sizes.of(entry.model.config)
            size = sizes.variant_bytes(part.recipe) if sizes else None
            if name in packed and sizes and size and part.recipe.prune:
                size -= int(sizes.block_weights * (1 - _PACKED_SHARE * (1 - part.recipe.prune.sparsity)))
            if not (folder.exists() if name in packed else is_variant(folder)):
                yield name, size


def case_table(rows: Sequence[Row]) -> tuple[Section, list[str]]:
    """Also the lines below it."""
    varying = [key for key in _AXES if len(distinct(row[key] for row in rows)) > 1]
    reasons = {
        reason: number
        for number, reason in enumerate(distinct(row["reason"] for row in rows if row["reason"]), 1)
    }
    names = {
        "model": shown("model"),
        "variant": shown("variant"),
        **{_TITLES.get(key, key): shown(key) for key in varying},
    }
    if "workload" in names:
        names["workload"] = lambda row: row["workload"] or "quality"
    names["status"] = lambda row: row["status"] + (f" [{reasons[row['reason']]}]" if row["reason"] else "")
    figures = {
        "builds": lambda row: (
            format_bytes(row["build_bytes"]) if row["build_bytes"] else row["builds"] and "yes"
        )
    }
    counts = ", ".join(
        f"{count:,} {status}" for status, count in Counter(row["status"] for row in rows).items()
    )
    fixed = "".join(f"; {key} {rows[0][key]}" for key in _AXES if key not in varying and rows[0][key])
    return tabulate(f"{len(rows):,} cases: {counts}{fixed}", rows, names, figures), [
        f"[{n}] {text}" for text, n in reasons.items()
    ]


def disk_summary(rows: Sequence[Row], models: Path, deleting: bool) -> str:
    by_model: Counter[str] = Counter()
    for row in rows:
        by_model[row["model"]] += row["build_bytes"] or 0
    needed, free = max(by_model.values()) if deleting else by_model.total(), free_disk(models)
    unknown = ", and more for models that are not downloaded yet" * any(
        row["builds"] and not row["build_bytes"] for row in rows
    )
    remedy = "" if needed <= free or deleting else " --delete-variants keeps one model's at a time."
    return (
        f"New variants take {format_bytes(needed)}{' at once' * deleting}{unknown}; {format_bytes(free)} is "
        f"free.{remedy}"
    )


def coverage_table(rows: Sequence[Row]) -> Section:
    cases = Counter((row["model"], row["variant"]) for row in rows)
    runnable = Counter((row["model"], row["variant"]) for row in rows if row["status"] != "skipped")
    models = distinct(row["model"] for row in rows)
    columns = [
        Column(
            variant,
            [
                f"{runnable[model, variant]}/{cases[model, variant]}" if cases[model, variant] else "-"
                for model in models
            ],
            True,
        )
        for variant in distinct(row["variant"] for row in rows)
    ]
    return Section("Cases that can run, of those asked for", [Column("model", models, False), *columns])


def as_script(plan: Plan, options: SweepOptions) -> str:
    """A command for each group. It skips nothing for this machine's sake, as it may run on another."""
    lines = [
        "#!/usr/bin/env bash",
        f"# The cases of the sweep {printable(plan.name)}.",
        "# shellcheck disable=SC2016,SC1003",
        "status=0",
    ]
    for groups in groups_of(plan.entries).values():
        for group in groups:
            reasons = {entry.key: skip_reason(entry, on_this_machine=False) for entry in group}
            lines += [
                printable(f"# Skipped {entry.model.name} {entry.variants.name}: {reasons[entry.key]}")
                for entry in group
                if reasons[entry.key]
            ]
            if runnable := [entry for entry in group if not reasons[entry.key]]:
                lines.append(f"{shlex.join(_command(runnable, plan, options))} || status=1")
    return "\n".join([*lines, 'exit "$status"', ""])


def _command(group: Sequence[Entry], plan: Plan, options: SweepOptions) -> list[str]:
    point, settings = group[0].point, plan.settings
    flags: dict[str, object] = {"recipe": distinct(entry.variants.reference for entry in group)}
    if (
        any(entry.variants.is_sparse for entry in group)
        and len(kernels := distinct(entry.point.kernel for entry in group)) == 1
    ):
        flags["kernel"] = kernels
    if point.evaluation:
        flags |= json.loads(point.evaluation)
    else:
        flags |= {key: getattr(point, key) for key in RUN_FLAGS if key != "kernel"}
        flags |= {"seconds": settings.seconds, "baseline": settings.baseline, "synthetic": settings.synthetic}
    flags |= {
        "calibration": settings.calibration,
        "set": as_overrides(settings.set),
        "time_limit": settings.time_limit,
    }
    flags |= {"out": options.out, "results": options.results, "trust_remote_code": options.trust_remote_code}
    words = ["ovbench", "eval" if point.evaluation else "run", group[0].model.reference]
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [] if given is None or given is False else [given]:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words

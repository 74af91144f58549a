"""A sweep before it runs: its rows, what it will build, its coverage, and the same cases as one script."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.variant import GRAPHS_FOLDER, is_variant
from ovbench.models.sizes import Sizes, packing_saves
from ovbench.reporting.columns import Section, distinct, shown, tabulate
from ovbench.results.fields import FIELDS, Keys, Row
from ovbench.results.schema import LLAMA_CPP
from ovbench.sweeping.journal import Journal
from ovbench.sweeping.matrix import axis_names
from ovbench.sweeping.plan import KEY_AXES, Entry, Plan, groups_of
from ovbench.sweeping.running import SweepOptions
from ovbench.system.console import format_bytes, printable
from ovbench.system.machine import free_disk
from ovbench.system.settings import flag_name
from ovbench.system.terminal import Column

_TITLES = {"kv_dtype": "KV", "context": "in", "new_tokens": "out"}


def planned_rows(plan: Plan, options: SweepOptions) -> list[Row]:
    """A variant counts at the first case that needs it."""
    journal, rows = Journal(plan), []
    seen: set[tuple[str, str]] = set()
    journal.read()
    axes, open_keys = (
        axis_names(),
        journal.open_keys(options.retry_failed, on_this_machine=not options.address),
    )
    shared: Keys = {"project": plan.settings.project, "label": plan.settings.run}
    for entry in plan.entries:
        earlier = journal.records.get(entry.key)
        row = shared | {
            key: value for key, value in entry.planned.case.flat().items() if key in axes and key in FIELDS
        }
        row |= {"model": entry.model.name, "variant": entry.variants.name, "synthetic": entry.model.synthetic}
        row["users"] = row["users"] if isinstance(row["users"], int) else None
        row["phase"] = None if entry.times else "quality"
        if earlier and entry.key not in open_keys:
            row |= {"status": earlier.result.status, "reason": earlier.result.reason}
        elif reason := entry.skip_reason(on_this_machine=not options.address):
            row |= {"status": "skipped", "reason": reason}
        else:
            new = dict(_needs(entry, plan.keywords["out"], seen))
            known = list(filter(None, new.values()))
            row |= {
                "status": "planned",
                "builds": ", ".join(new) or None,
                "build_bytes": sum(known) if known else None,
            }
        rows.append(Row(**row))
    return rows


def _needs(entry: Entry, models: Path, seen: set[tuple[str, str]]) -> Iterator[tuple[str, int | None]]:
    for name in entry.builds if entry.variants.gguf else ():
        if (entry.model.name, name) not in seen and not (models / entry.model.name / name).exists():
            yield name, entry.planned.artifact.weight_bytes
        seen.add((entry.model.name, name))
    for part in entry.variants.parts if entry.builds else ():
        folder, sizes = models / entry.model.name / part.name, Sizes.of(entry.model.config)
        size = sizes.variant_bytes(part.recipe.scheme.widths()) if sizes else None
        missing = {} if is_variant(folder) else {part.name: size}
        kernel, recipe = entry.planned.case.kernel, part.recipe
        if (
            kernel != "stock"
            and recipe.scheme.integer_bits
            and not (folder / GRAPHS_FOLDER / kernel).exists()
        ):
            weights = sizes.block_weights if sizes and recipe.scheme.integer_bits == 8 else 0
            zeros = recipe.prune.sparsity if recipe.prune and kernel == "sparse" else 0
            packed = size and size - packing_saves(weights, weights * zeros)
            missing[f"{part.name}/{GRAPHS_FOLDER}/{kernel}"] = packed
        yield from (
            (name, builds) for name, builds in missing.items() if (entry.model.name, name) not in seen
        )
        seen.update((entry.model.name, name) for name in missing)


def case_table(rows: Sequence[Row]) -> tuple[Section, list[str]]:
    """Also the lines below it."""
    axes = [key for key in distinct([*KEY_AXES, *axis_names()]) if key in FIELDS]
    varying = [key for key in axes if len(distinct(row.get(key) for row in rows)) > 1]
    reasons = {
        reason: number for number, reason in enumerate(distinct(row.reason for row in rows if row.reason), 1)
    }
    names = {
        "model": shown("model"),
        "variant": shown("variant"),
        **{_TITLES.get(key, key): shown(key) for key in varying},
    }
    if "workload" in names:
        names["workload"] = lambda row: row.workload or "quality"
    names["status"] = lambda row: row.status + (f" [{reasons[row.reason]}]" if row.reason else "")
    figures = {
        "builds": lambda row: format_bytes(row.build_bytes) if row.build_bytes else row.builds and "yes"
    }
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(row.status for row in rows).items())
    fixed = "".join(f"; {key} {rows[0].get(key)}" for key in axes if key not in varying and rows[0].get(key))
    return tabulate(f"{len(rows):,} cases: {counts}{fixed}", rows, names, figures), [
        f"[{n}] {text}" for text, n in reasons.items()
    ]


def disk_summary(rows: Sequence[Row], models: Path, deleting: bool) -> str:
    by_model: Counter[str] = Counter()
    for row in rows:
        by_model[row.model] += row.build_bytes or 0
    needed, free = max(by_model.values()) if deleting else by_model.total(), free_disk(models)
    unknown = ", and more for models that are not downloaded yet" * any(
        row.builds and not row.build_bytes for row in rows
    )
    remedy = "" if needed <= free or deleting else " --delete-variants keeps one model's at a time."
    return (
        f"New variants take {format_bytes(needed)}{' at once' * deleting}{unknown}; "
        f"{format_bytes(free)} is free.{remedy}"
    )


def coverage_table(rows: Sequence[Row]) -> Section:
    cases = Counter((row.model, row.variant) for row in rows)
    runnable = Counter((row.model, row.variant) for row in rows if row.status != "skipped")
    models = distinct(row.model for row in rows)
    columns = [
        Column(
            variant,
            [
                f"{runnable[model, variant]}/{cases[model, variant]}" if cases[model, variant] else "-"
                for model in models
            ],
            True,
        )
        for variant in distinct(row.variant for row in rows)
    ]
    return Section("Cases that can run, of those asked for", [Column("model", models, False), *columns])


def as_script(plan: Plan) -> str:
    """A command for each group and engine. It may run on another machine, so this one skips nothing."""
    lines = [
        "#!/usr/bin/env bash",
        f"# The cases of the sweep {printable(plan.name)}.",
        "# shellcheck disable=SC2016,SC1003",
        "status=0",
    ]
    for groups in groups_of(plan.entries).values():
        for group in groups:
            reasons = {entry.key: entry.skip_reason(on_this_machine=False) for entry in group}
            lines += [
                printable(f"# Skipped {entry.model.name} {entry.variants.name}: {reasons[entry.key]}")
                for entry in group
                if reasons[entry.key]
            ]
            runnable = [entry for entry in group if not reasons[entry.key]]
            commands = (_command(command, plan) for command in _by_command(runnable))
            lines += [f"{shlex.join(command)} || status=1" for command in commands]
    return "\n".join([*lines, 'exit "$status"', ""])


def _by_command(group: Sequence[Entry]) -> list[list[Entry]]:
    """One for each engine. llama.cpp goes with an engine that runs variants, as they are compared."""
    by_engine: dict[str, list[Entry]] = {}
    host = next((entry.planned.engine.name for entry in group if entry.planned.engine.runs is Variants), None)
    for entry in sorted(group, key=lambda entry: bool(entry.variants.gguf)):
        name = entry.planned.case.engine
        by_engine.setdefault((host or name) if entry.variants.gguf else name, []).append(entry)
    return list(by_engine.values())


def _command(group: Sequence[Entry], plan: Plan) -> list[str]:
    first, built = group[0], [entry for entry in group if not entry.variants.gguf]
    kernels = distinct(entry.planned.case.kernel for entry in built)
    artifacts = [entry.planned.artifact for entry in built]
    usual = distinct(
        kernel
        for artifact in artifacts
        for kernel in (artifact.usual_kernels if isinstance(artifact, Variants) else ["stock"])
    )
    flags = {
        "recipe": distinct(entry.variants.reference for entry in built),
        "gguf": distinct(entry.variants.gguf for entry in group if entry.variants.gguf and entry.builds),
        **first.all_keywords(plan.keywords),
        **({} if built else {"engine": LLAMA_CPP}),
    }
    flags |= {"kernel": None if set(kernels) == set(usual) else kernels}
    if flags.get("baseline") not in [entry.variants.name for entry in group]:
        flags["baseline"] = None
    idle = plan.building.recipe_overrides.keys() - {
        key for entry in group for part in entry.variants.parts for key in part.overrides
    }
    flags["set"] = [f"{key}={value}" for key, value in plan.building.set.items() if key not in idle]
    words = ["ovbench", "run" if first.times else "eval", *distinct(entry.model.reference for entry in group)]
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [] if given is None or given is False else [given]:
            words += [flag_name(name), *([] if value is True else [str(value)])]
    return words

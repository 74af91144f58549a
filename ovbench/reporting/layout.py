"""Arranges rows for reading: a table per model and workload, with a column only for what varies."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.reporting import columns, side_by_side
from ovbench.reporting.columns import Cell, Section, distinct, shown, tabulate
from ovbench.reporting.serving import FLEET, LOAD, SERVING, by_capacity, capacity_range
from ovbench.results.fields import Keys, Row
from ovbench.results.schema import LLAMA_CPP, REMOTE
from ovbench.system.console import number
from ovbench.system.terminal import Column

_SECTION_KEYS = (
    "machine",
    "model",
    "synthetic",
    "workload",
    "batch",
    "context",
    "new_tokens",
    "prompts",
    "slo",
    "think_time",
    "target_users",
)
MANY_MODELS = 4
_USUAL_WINDOW = 512
_PHASE_ORDER = {"step": 0, "prefill": 1, "decode": 2, None: 4}
# Column title, and the words for the heading when all rows agree.
_SETTINGS = {
    "engine": ("engine", "engine {}"),
    "device": ("device", "on {}"),
    "gpu": ("GPU", "{}"),
    "kernel": ("kernel", "{} kernel"),
    "inference_precision": ("precision", "{}"),
    "kv_dtype": ("KV", "KV {}"),
    "threads": ("threads", "threads {}"),
    "sockets": ("sockets", "sockets {}"),
    "hint": ("hint", "{} hint"),
    "streams": ("streams", "streams {}"),
    "data_shape": ("shapes", "own shapes"),
    "load_config": ("config", "own config"),
    "extra_args": ("flags", "flags {}"),
    "attention": ("attention", ""),
    "torch_mode": ("mode", ""),
    "prefix_caching": ("prefix cache", "prefix caching"),
    "cache_size": ("cache GB", "cache {:g} GB"),
    "batched_tokens": ("tokens a pass", "{} tokens a pass"),
    "other_settings": ("settings", "{}"),
    "run": ("run", ""),
}
_UNREMARKABLE: dict[str, list[object]] = {
    "hint": ["latency"],
    "device": ["cpu", REMOTE],
    "streams": [1],
    "engine": ["benchmark_app", "genai"],
    "prefix_caching": [False],
}


def sections(rows: Sequence[Row], *, details: bool = False) -> list[Section]:
    grouped: dict[tuple[object, ...], list[Row]] = {}
    counted = columns.is_summarised(rows)
    for row in (row for row in rows if row.status == "ok" or not counted):
        grouped.setdefault(tuple(row.get(key) for key in _SECTION_KEYS), []).append(row)
    machines_differ = len(distinct(row.machine for row in rows)) > 1
    texts = distinct(columns.protocol(row) for row in rows if row.text)
    found, of_scores = _all_models(rows), dict[str, list[list[Column]]]()
    shown_first = sorted(rows, key=lambda row: row.phase == "prefill")
    models = {model: index for index, model in enumerate(distinct(row.model for row in shown_first))}
    for members in sorted(
        grouped.values(), key=lambda group: (models[group[0].model], group[0].workload == "step")
    ):
        members.sort(key=lambda row: _PHASE_ORDER.get(row.phase, 3))
        heading, names = describe(members, machines_differ=machines_differ)
        is_load = any(row.users or row.rate or row.phase == "serve" for row in members)
        tables = _loads if is_load else _timings if members[0].workload else _scores
        for table in tables(heading, members, names, texts):
            # The same scores stand beside the timings of each length, but their own tables are shown once.
            if table.heading.startswith(f"{heading}: ") and not table.is_detail:
                if table.columns in (earlier := of_scores.setdefault(members[0].model, [])):
                    continue
                earlier.append(table.columns)
            found.append(table)
    found += [_failures(rows)] if counted else []
    return [section for section in found if section.columns and (details or not section.is_detail)]


def _all_models(rows: Sequence[Row]) -> list[Section]:
    """A line for each model, with its fastest decoding or with why it has none."""
    by_model: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.phase == "prefill"):
        by_model.setdefault(row.model, []).append(row)
    if len(by_model) < MANY_MODELS:
        return []
    lines = [
        max(
            side_by_side.lines_of(of_model),
            key=lambda line: (line.status == "ok", line.phase == "decode", line.tokens_per_s or 0),
        )
        for of_model in by_model.values()
    ]

    def failures(line: Row) -> str:
        causes = Counter(row.cause or row.status for row in by_model[line.model] if row.status != "ok")
        return (
            f"{causes.total():,}, {'all' if len(causes) == 1 else 'most'} {causes.most_common(1)[0][0]}"
            if causes
            else ""
        )

    names: dict[str, Cell] = {
        "model": shown("model"),
        "fastest": lambda line: columns.short_label(line) if line.status == "ok" else "no result",
    }
    for key in ("gpu", "context", "batch"):
        if len({line.get(key) for line in lines if line.status == "ok"}) > 1:
            names[key] = shown(key)
    figures = {title: side_by_side.SPEED[title] for title in ("tokens/s", "prefill ms")}
    figures |= {"memory": columns.memory, "failed cases": failures}
    return [tabulate(f"All {len(lines):,} models, each with its fastest case", lines, names, figures)]


def _failures(rows: Sequence[Row]) -> Section:
    reasons: dict[tuple[str, str], Counter[str]] = {}
    for row in (row for row in rows if row.status != "ok"):
        reason = row.reason or ""
        reasons.setdefault((row.status, row.cause or reason), Counter())[reason] += 1
    kinds = sorted(reasons, key=lambda kind: -reasons[kind].total())
    table = [
        Column("status", [status for status, _ in kinds], False),
        Column("cause", [cause * (status == "failed") for status, cause in kinds], False),
        Column("commonest reason", [reasons[kind].most_common(1)[0][0] for kind in kinds], False),
        Column("cases", [f"{reasons[kind].total():,}" for kind in kinds], True),
    ]
    return Section(
        "Cases without a result (--format csv lists each)", [column for column in table if any(column.cells)]
    )


def describe(rows: list[Row], *, machines_differ: bool) -> tuple[str, dict[str, Cell]]:
    """What the rows share, and columns for what tells them apart."""
    finished = [row for row in rows if row.status == "ok"] or rows
    # The names of other engines' rows say what ran them, and OpenVINO's settings do not apply to those.
    described = [row for row in finished if row.engine not in ("torch", LLAMA_CPP)] or finished
    values = {key: distinct(row.get(key) for row in described) for key in _SETTINGS}
    # The run tells rows apart only where nothing else does.
    if len(
        {
            tuple(
                map(
                    row.get,
                    ("variant", "draft", "phase", "users", "rate", "task", "metric", *list(_SETTINGS)[:-1]),
                )
            )
            for row in rows
        }
    ) == len(rows):
        values["run"] = []
    values["threads"] = distinct(row.threads for row in finished)
    values["kernel"] = []  # The names say it.
    values |= {
        key: distinct(row.get(key) for row in finished if row.get(key)) for key in ("attention", "torch_mode")
    }
    first = rows[0]
    model = first.model + (" (synthetic weights)" if first.synthetic else "")
    words = [f"{model}: {first.workload or 'quality'}"]
    words += [
        f"{key.replace('_', ' ')} {first.get(key)}"
        for key in ("context", "new_tokens", "batch", "prompts", "slo")
        if first.get(key) is not None
    ]
    words += [] if first.think_time is None else [f"pauses of {first.think_time:g} s"]
    words += [
        phrase.format(values[key][0])
        for key, (_, phrase) in _SETTINGS.items()
        if phrase and len(values[key]) == 1 and values[key][0] not in (None, *_UNREMARKABLE.get(key, ()))
    ]
    words += [f"on {first.machine or 'an unknown machine'}"] if machines_differ else []
    varying = {title: shown(key) for key, (title, _) in _SETTINGS.items() if len(values[key]) > 1}
    return ", ".join(words), {"variant": columns.short_label, "recipe": columns.recipe_mark, **varying}


def _timings(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    with_phase = names | {"phase": lambda row: row.phase if row.status == "ok" else row.status}
    quality = side_by_side.quality(rows, texts)
    if all(row.phase in ("prefill", "decode", None) for row in rows):
        figures = side_by_side.SPEED | side_by_side.SIZE | quality
        yield tabulate(heading, side_by_side.lines_of(rows), names | side_by_side.STATUS, figures)
    else:
        has_phases = len({row.phase for row in rows} - {None}) > 1
        shown_names = with_phase if has_phases else names | side_by_side.STATUS
        yield tabulate(heading, rows, shown_names, columns.TIMING | {"perplexity": quality["perplexity"]})
    yield from _of_drafts(heading, [row for row in rows if row.phase == "decode"], names)
    yield from _of_answers(heading, [row for row in rows if row.phase != "prefill"], names)
    yield from (_shape_groups(row.variant, row.shape_groups) for row in rows if row.shape_groups)
    details = tabulate(
        f"Decoding in detail: {heading}",
        [row for row in rows if row.phase == "decode"],
        names,
        columns.DECODING,
    )
    if any(column.title in columns.DECODING for column in details.columns):
        yield replace(details, is_detail=True)
    for reference in distinct(row.gpu_reference for row in rows if row.gpu_reference):
        compared = [row for row in rows if row.gpu_reference == reference]
        yield tabulate(
            f"CPU against GPU: {rows[0].machine}, against {reference}",
            compared,
            with_phase,
            columns.GPU_GAP,
        )


def _loads(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    quality = {"perplexity": side_by_side.quality(rows, texts)["perplexity"]}
    yield tabulate(heading, rows, names | LOAD | side_by_side.STATUS, SERVING | quality)
    yield from _of_drafts(heading, rows, names | LOAD)
    if searches := [row for row in by_capacity(rows) if row.target_users]:
        title = f"Machines for {searches[0].target_users:,} users: {heading}"
        yield tabulate(title, searches, names, {"users on one": capacity_range} | FLEET)


def _of_drafts(heading: str, rows: list[Row], names: dict[str, Cell]) -> Iterator[Section]:
    figures = columns.cells("draft_tokens", "tokens_per_pass") | {
        "gain": columns.with_interval("draft_speedup", "{:.2f}".format)
    }
    if drafted := [row for row in rows if row.draft and row.status == "ok"]:
        yield tabulate(f"{heading}: drafts, each against its variant without one", drafted, names, figures)


def _scores(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    figures = {
        "perplexity": columns.marked(columns.with_interval("perplexity", number), texts)
    } | columns.AGREEMENT
    yield tabulate(heading, [row for row in rows if not row.task], names | side_by_side.STATUS, figures)
    yield from quality_details(rows, heading, names)
    on_tasks = sorted((row for row in rows if row.task), key=lambda row: (row.task, row.metric))
    names = {"task": shown("task"), "metric": shown("metric")} | names
    yield tabulate(f"{heading}: tasks", on_tasks, names, columns.TASK)
    flipping = [row for row in on_tasks if row.flips is not None]
    yield tabulate(
        f"{heading}: questions that changed between right and wrong", flipping, names, columns.FLIPS
    )


def quality_details(
    rows: Sequence[Row], heading: str = "", names: dict[str, Cell] | None = None
) -> Iterator[Section]:
    names, heading = names or {"variant": columns.label}, heading or "Quality"
    if kinds := distinct(kind for row in rows for kind in row.by_text or ()):
        cells = {kind: functools.partial(_of_kind, kind) for kind in kinds}
        title = f"{heading}: the increase in perplexity and the KL divergence, by text"
        yield tabulate(title, [row for row in rows if row.by_text], names, cells)
    if len(ends := sorted({part["up_to"] for row in rows for part in row.kl_by_position or ()})) > 1:
        cells = {f"{end:,}": functools.partial(_up_to, end) for end in ends}
        title = f"{heading}: the KL divergence by position, up to token"
        table = tabulate(title, [row for row in rows if row.kl_by_position], names, cells)
        yield replace(table, is_detail=ends[-1] <= _USUAL_WINDOW)
    yield from _of_answers(heading, rows, names)


def _of_kind(kind: str, row: Row) -> str:
    found = (row.by_text or {}).get(kind, {})
    increase, divergence = found.get("perplexity_increase"), found.get("kl_divergence")
    return " ".join(
        render(value)
        for render, value in ((columns.change, increase), (columns.nats, divergence))
        if value is not None
    )


def _up_to(end: int, row: Row) -> str:
    return "".join(
        columns.nats(part["kl_divergence"]) for part in row.kl_by_position or () if part["up_to"] == end
    )


def _of_answers(heading: str, rows: Sequence[Row], names: dict[str, Cell]) -> Iterator[Section]:
    if answering := [row for row in rows if row.answers]:
        yield tabulate(f"{heading}: answers, against the source's", answering, names, columns.ANSWERS)


def _shape_groups(variant: str, groups: list[Keys]) -> Section:
    figures = [
        Column(title, [number(group[key]) if key in group else "" for group in groups], True)
        for title, key in (("median ms", "latency_ms"), ("average ms", "average_ms"))
    ]
    shapes = Column("shapes", [group["shapes"] for group in groups], False)
    return Section(
        f"Shape groups of {variant}", [shapes, *(column for column in figures if any(column.cells))]
    )

"""Arranges rows for reading: a table per model and workload, with a column only for what varies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.reporting import columns, side_by_side
from ovbench.reporting.columns import Cell, Section, distinct, shown, tabulate
from ovbench.reporting.serving import LOAD, SERVING
from ovbench.results.fields import Row
from ovbench.results.schema import LLAMA_CPP, SERVE
from ovbench.system.console import number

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
)
_PHASE_ORDER = ("step", "prefill", "decode", "serve", "mixed", "quality", None)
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
    "run": ("run", ""),
}
_UNREMARKABLE = {
    "hint": "latency",
    "device": "cpu",
    "streams": 1,
    "kernel": "stock",
    "engine": "benchmark_app",
    "prefix_caching": False,
}


def sections(rows: Sequence[Row], *, details: bool = False) -> list[Section]:
    grouped: dict[tuple[object, ...], list[Row]] = {}
    counted = columns.is_summarised(rows)
    for row in (row for row in rows if row["status"] == "ok" or not counted):
        grouped.setdefault(tuple(row[key] for key in _SECTION_KEYS), []).append(row)
    machines_differ = len(distinct(row["machine"] for row in rows)) > 1
    texts = distinct(columns.protocol(row) for row in rows if row["text"])
    found: list[Section] = []
    models = {model: index for index, model in enumerate(distinct(row["model"] for row in rows))}
    for members in sorted(
        grouped.values(), key=lambda group: (models[group[0]["model"]], group[0]["workload"] == "step")
    ):
        members.sort(key=lambda row: _PHASE_ORDER.index(row["phase"]))
        heading, names = describe(members, machines_differ=machines_differ)
        tables = {None: _scores, SERVE: _loads}.get(members[0]["workload"], _timings)
        found += tables(heading, members, names, texts)
    found += [_failures(rows)] if counted else []
    return [section for section in found if section.columns and (details or not section.is_detail)]


def _failures(rows: Sequence[Row]) -> Section:
    reasons: dict[tuple[str, str], Counter[str]] = {}
    for row in (row for row in rows if row["status"] != "ok"):
        reasons.setdefault((row["status"], row["cause"] or row["reason"]), Counter())[row["reason"]] += 1
    lines = [
        {
            "status": status,
            "cause": cause if status == "failed" else None,
            "cases": alike.total(),
            "reason": alike.most_common(1)[0][0],
        }
        for (status, cause), alike in sorted(reasons.items(), key=lambda entry: -entry[1].total())
    ]
    names = {"status": shown("status"), "cause": shown("cause"), "commonest reason": shown("reason")}
    return tabulate(
        "Cases without a result (--format csv lists each)",
        lines,
        names,
        {"cases": shown("cases", "{:,}".format)},
    )


def describe(rows: list[Row], *, machines_differ: bool) -> tuple[str, dict[str, Cell]]:
    """What the rows share, and columns for what tells them apart."""
    finished = [row for row in rows if row["status"] == "ok"] or rows
    # The names of other engines' rows say what ran them, and OpenVINO's settings do not apply to those.
    described = [row for row in finished if row["engine"] not in ("torch", LLAMA_CPP)] or finished
    values = {key: distinct(row[key] for row in described) for key in _SETTINGS}
    # The run tells rows apart only where nothing else does.
    if len(
        {
            tuple(
                map(row.get, ("variant", "phase", "users", "rate", "task", "metric", *list(_SETTINGS)[:-1]))
            )
            for row in rows
        }
    ) == len(rows):
        values["run"] = []
    values["threads"] = distinct(row["threads"] for row in finished)
    values["kernel"] = []  # The names say it.
    values |= {key: distinct(row[key] for row in finished if row[key]) for key in ("attention", "torch_mode")}
    first = rows[0]
    model = first["model"] + (" (synthetic weights)" if first["synthetic"] else "")
    words = [f"{model}: {first['workload'] or 'quality'}"]
    words += [
        f"{key.replace('_', ' ')} {first[key]}"
        for key in ("context", "new_tokens", "batch", "prompts", "slo")
        if first[key] is not None
    ]
    words += [
        phrase.format(values[key][0])
        for key, (_, phrase) in _SETTINGS.items()
        if phrase and len(values[key]) == 1 and values[key][0] not in (None, _UNREMARKABLE.get(key))
    ]
    words += [f"on {first['machine'] or 'an unknown machine'}"] if machines_differ else []
    varying = {title: shown(key) for key, (title, _) in _SETTINGS.items() if len(values[key]) > 1}
    return ", ".join(words), {"variant": columns.short_label, "recipe": columns.recipe_mark, **varying}


def _timings(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    with_phase = names | {"phase": lambda row: row["phase"] if row["status"] == "ok" else row["status"]}
    quality = side_by_side.quality(rows, texts)
    if rows[0]["workload"] == "generate" and all(row["phase"] != "mixed" for row in rows):
        figures = side_by_side.SPEED | side_by_side.SIZE | quality
        yield tabulate(heading, side_by_side.lines_of(rows), names | side_by_side.STATUS, figures)
    else:
        has_phases = len({row["phase"] for row in rows} - {None}) > 1
        shown_names = with_phase if has_phases else names | side_by_side.STATUS
        yield tabulate(heading, rows, shown_names, columns.TIMING | {"perplexity": quality["perplexity"]})
    for row in (row for row in rows if row["shape_groups"]):
        figures = {"median ms": _of_group("latency_ms"), "average ms": _of_group("average_ms")}
        yield tabulate(
            f"Shape groups of {row['variant']}", row["shape_groups"], {"shapes": shown("shapes")}, figures
        )
    details = tabulate(
        f"Decoding in detail: {heading}",
        [row for row in rows if row["phase"] == "decode"],
        names,
        columns.DECODING,
    )
    if any(column.title in columns.DECODING for column in details.columns):
        yield replace(details, is_detail=True)
    for reference in distinct(row["gpu_reference"] for row in rows if row["gpu_reference"]):
        compared = [row for row in rows if row["gpu_reference"] == reference]
        yield tabulate(
            f"CPU against GPU: {rows[0]['machine']}, against {reference}",
            compared,
            with_phase,
            columns.GPU_GAP,
        )


def _loads(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    quality = {"perplexity": side_by_side.quality(rows, texts)["perplexity"]}
    yield tabulate(heading, rows, names | LOAD | side_by_side.STATUS, SERVING | quality)


def _scores(heading: str, rows: list[Row], names: dict[str, Cell], texts: list[str]) -> Iterator[Section]:
    figures = {
        "perplexity": columns.marked(columns.with_interval("perplexity", number), texts)
    } | columns.AGREEMENT
    yield tabulate(heading, [row for row in rows if not row["task"]], names | side_by_side.STATUS, figures)
    on_tasks = sorted((row for row in rows if row["task"]), key=lambda row: (row["task"], row["metric"]))
    yield tabulate(
        f"{heading}: tasks",
        on_tasks,
        {"task": shown("task"), "metric": shown("metric")} | names,
        columns.TASK,
    )


def _of_group(key: str) -> Cell:
    return lambda group: number(group[key]) if key in group else None

"""Arranges rows for reading: a table per model and workload, with a column only for what varies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.console import format_bytes
from ovbench.results.rows import Row

_SECTION_KEYS = ("machine", "model", "synthetic", "workload", "batch", "context", "new_tokens")
_PHASE_ORDER = ("step", "prefill", "decode", "quality", None)
# Column title, and the words for the heading when all rows agree.
_SETTINGS = {
    "inference_precision": ("precision", "{}"),
    "kv_dtype": ("KV", "KV {}"),
    "threads": ("threads", "threads {}"),
    "hint": ("hint", "{} hint"),
    "streams": ("streams", "streams {}"),
    "data_shape": ("shapes", "own shapes"),
    "load_config": ("config", "own config"),
    "extra_args": ("flags", "flags {}"),
    "attention": ("attention", ""),
    "torch_mode": ("mode", ""),
    "run": ("run", ""),
}
_DISPENSABLE = ("zeros", "int8", "load s", "compile s")
Cell = Callable[[Row], str | None]
_UNREMARKABLE = {"hint": "latency", "streams": 1}


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool
    dispensable: bool = False  # Left out when the terminal is too narrow for all.


@dataclass(frozen=True)
class Section:
    heading: str
    columns: list[Column]


def sections(rows: Sequence[Row]) -> list[Section]:
    grouped: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        grouped.setdefault(tuple(row[key] for key in _SECTION_KEYS), []).append(row)
    machines_differ = len(_distinct(row["machine"] for row in rows)) > 1
    texts = _distinct(_protocol(row) for row in rows if row["text"])
    return [section for members in grouped.values() for section in _sections(members, machines_differ, texts)]


def footnotes(rows: Sequence[Row]) -> list[str]:
    timed = [row for row in rows if row["latency_ms"] is not None]
    notes = [f"Machine: {machine}." for machine in _distinct(row["machine"] for row in rows)]
    gpus = (f"GPU: {row['gpu']}, driver {row['gpu_driver'] or 'unknown'}." for row in rows if row["gpu"])
    notes += _distinct(gpus)
    if any(row["speedup_low"] != row["speedup_high"] for row in timed):
        notes.append("Speed-ups come from paired rounds, with a 95% interval. --precision 5% narrows it.")
    if limits := [row["bandwidth_gb_s"] for row in timed if row["bandwidth_gb_s"]]:
        span = " to ".join(_distinct(f"{limit:.0f}" for limit in (min(limits), max(limits))))
        notes.append(
            f"Of bandwidth: how close reading the weights and cache comes to the memory's {span} GB/s."
        )
    if any(row["paired"] and row["speedup_low"] is None for row in timed):
        notes.append("One round gives no interval. Use --rounds 3 or more.")
    if any(row["paired"] is False for row in timed):
        notes.append("An unpaired speed-up compares separate runs, so drift of the machine is in it.")
    if any(row["speedup"] is None and row["engine"] != "torch" for row in timed):
        notes.append("A row has no speed-up when the baseline has no row with the same settings.")
    if any(row["phase"] == "step" for row in timed):
        notes.append(
            "`step` copies the whole KV cache in and out, which hides much of any gain. `generate` does not."
        )
    if any(row["synthetic"] for row in rows):
        notes.append("Synthetic weights are right for timing, and say nothing of quality.")
    texts = _distinct(_protocol(row) for row in rows if row["text"])
    for number, text in enumerate(texts, start=1):
        notes.append(f"Perplexity{f' [{number}]' if len(texts) > 1 else ''}: {text}.")
    if len(texts) > 1:
        notes.append("Perplexities with different numbers cannot be compared.")
    subjects: dict[str, list[str]] = {}
    for row in rows:
        ending = (
            f"{row['workload'] or 'scoring'} {row['status']}. {row['reason']}"
            if row["status"] != "ok"
            else None
        )
        warnings = [f"Warning. {warning}" for warning in (row["warnings"] or "").splitlines()]
        remarks = (row["sparse_decompression"], *(row["notes"] or "").splitlines(), ending, *warnings)
        for remark in filter(None, remarks):
            subjects.setdefault(remark, []).append(_label(row))
    return notes + [f"{', '.join(_distinct(labels))}: {remark}" for remark, labels in subjects.items()]


def _sections(rows: list[Row], machines_differ: bool, texts: list[str]) -> list[Section]:
    rows = sorted(rows, key=lambda row: _PHASE_ORDER.index(row["phase"]))
    # The label of a torch row names its own precision, and OpenVINO's settings do not apply to it.
    described = [row for row in rows if row["status"] == "ok" and row["engine"] != "torch"] or rows
    values = {key: _distinct(row[key] for row in described) for key in _SETTINGS}
    first = rows[0]
    model = first["model"] + (" (synthetic weights)" if first["synthetic"] else "")
    words = [f"{model}: {first['workload'] or 'quality'}"]
    words += [
        f"{key.replace('_', ' ')} {first[key]}" for key in ("context", "new_tokens", "batch") if first[key]
    ]
    words += [
        phrase.format(values[key][0])
        for key, (_, phrase) in _SETTINGS.items()
        if phrase and len(values[key]) == 1 and values[key][0] not in (None, _UNREMARKABLE.get(key))
    ]
    words += [f"on {first['machine']}"] if machines_differ else []
    if len({row["threads"] for row in rows if row["status"] == "ok"}) > 1:
        values["threads"] = _distinct(row["threads"] for row in rows)

    for key in ("attention", "torch_mode"):
        values[key] = _distinct(row[key] for row in rows if row[key])

    def perplexity(row: Row) -> str | None:
        if row["perplexity"] is None:
            return None
        return number(row["perplexity"], 4) + (
            f" [{texts.index(_protocol(row)) + 1}]" if len(texts) > 1 else ""
        )

    engines = {row["engine"] for row in rows} - {"torch"}
    words += [f"engine {engine}" for engine in engines if engines == {"openvino"} and first["workload"]]
    varying: dict[str, Cell] = {
        "engine": _shown("engine", str) if len(engines) > 1 else lambda _: None,
        "kernel": _shown("kernel", str) if any(row["kernel"] != "stock" for row in rows) else lambda _: None,
        **{title: _shown(key, str) for key, (title, _) in _SETTINGS.items() if len(values[key]) > 1},
    }
    names = {"variant": _variant, **varying}
    phase: dict[str, Cell] = {"phase": lambda row: row["phase"] if row["status"] == "ok" else row["status"]}
    main: dict[str, Cell] = {
        "latency ms": _shown("latency_ms", number),
        "tokens/s": _shown("tokens_per_s", number),
        "speed-up": _speedup,
        "size": _shown("weight_bytes", format_bytes),
        "zeros": _shown("sparsity", _percent),
        "int8": _shown("int8_share", _percent),
        "perplexity": perplexity,
    }
    decoding: dict[str, Cell] = {
        **{f"p{rank} ms": _shown(f"p{rank}_ms", number) for rank in (50, 90, 99)},
        "of bandwidth": _shown("bandwidth_share", _percent),
        "J/token": _shown("joules_per_token", number),
        "load s": _shown("load_ms", lambda ms: number(ms / 1000, 2)),
        "compile s": _shown("compile_ms", lambda ms: number(ms / 1000, 2)),
        "memory": _shown("peak_rss_mb", lambda mb: format_bytes(mb * 1e6)),
        "GPU memory": _shown("peak_gpu_reserved_mb", lambda mb: format_bytes(mb * 1e6)),
    }
    gap: dict[str, Cell] = {
        "CPU tokens/s": _shown("tokens_per_s", number),
        "GPU tokens/s": lambda row: number(row["tokens_per_s"] * row["gpu_ratio"]),
        "GPU over CPU": _shown("gpu_ratio", lambda ratio: f"{number(ratio)}x"),
    }
    tables = [
        _tabulate(", ".join(words), rows, names | phase, main),
        _tabulate("Decoding in detail", [row for row in rows if row["phase"] == "decode"], names, decoding),
        *(
            _tabulate(
                f"CPU against GPU: {first['machine']}, against {reference}",
                [row for row in rows if row["gpu_reference"] == reference],
                names | phase,
                gap,
            )
            for reference in _distinct(row["gpu_reference"] for row in rows if row["gpu_reference"])
        ),
    ]
    return [table for table in tables if table.columns]


def _tabulate(heading: str, rows: Sequence[Row], names: dict[str, Cell], figures: dict[str, Cell]) -> Section:
    columns = [
        Column(
            title,
            [cell(row) or "" for row in rows],
            title in figures and title != "speed-up",
            title in _DISPENSABLE,
        )
        for title, cell in (names | figures).items()
    ]
    return Section(heading, [column for column in columns if any(column.cells)])


def _shown(key: str, render: Callable[[Any], str]) -> Cell:
    return lambda row: None if row[key] is None else render(row[key])


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _label(row: Row) -> str:
    return _variant(row) + (f" ({row['kernel']} kernel)" if row["kernel"] != "stock" else "")


def _variant(row: Row) -> str:
    return row["variant"] + (f" (torch {row['device']})" if row["engine"] == "torch" else "")


def _speedup(row: Row) -> str | None:
    if row["speedup"] is None:
        return None
    if row["baseline"] == row["variant"] and row["kernel"] == "stock":
        return "reference" if row["engine"] == "torch" else "baseline"
    if row["speedup_low"] is None:
        return f"{row['speedup']:.2f}x" + ("" if row["paired"] else " unpaired")
    if row["speedup_low"] <= 1 <= row["speedup_high"]:
        return "no measurable difference"
    return f"{row['speedup']:.2f}x ({row['speedup_low']:.2f}-{row['speedup_high']:.2f})"


def _protocol(row: Row) -> str:
    return "{windows} windows of {window} tokens of {text} (sha256 {text_sha256:.8})".format(**row)


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, never an exponent for an ordinary value."""
    if value >= 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, digits - len(str(int(value))) + (value < 1))}f}"


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))

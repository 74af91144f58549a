"""Arranges rows for reading: a table per model and workload, with a column only for what varies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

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
    "run": ("run", ""),
}
_UNREMARKABLE = {"hint": "latency", "streams": 1}


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool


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
    return [_section(members, machines_differ, texts) for members in grouped.values()]


def footnotes(rows: Sequence[Row]) -> list[str]:
    timed = [row for row in rows if row["latency_ms"] is not None]
    notes = [f"Machine: {machine}." for machine in _distinct(row["machine"] for row in rows)]
    if any(row["speedup_low"] != row["speedup_high"] for row in timed):
        notes.append("Speed-ups come from paired rounds, with a 95% interval in brackets.")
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
        for remark in filter(None, (row["sparse_decompression"], row["notes"], ending)):
            subjects.setdefault(remark, []).append(_label(row))
    return notes + [f"{', '.join(_distinct(labels))}: {remark}" for remark, labels in subjects.items()]


def _section(rows: list[Row], machines_differ: bool, texts: list[str]) -> Section:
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

    def column(title: str, cell: Callable[[Row], str | None], numeric: bool = True) -> Column:
        return Column(title, [cell(row) or "" for row in rows], numeric)

    def optional(key: str, render: Callable[[float], str]) -> Callable[[Row], str | None]:
        return lambda row: None if row[key] is None else render(row[key])

    def perplexity(row: Row) -> str | None:
        if row["perplexity"] is None:
            return None
        return _number(row["perplexity"], 4) + (
            f" [{texts.index(_protocol(row)) + 1}]" if len(texts) > 1 else ""
        )

    has_own_kernel = any(row["kernel"] != "stock" for row in rows)
    columns = [
        column("variant", _variant, numeric=False),
        column("kernel", lambda row: row["kernel"] if has_own_kernel else None, numeric=False),
        column("phase", lambda row: row["phase"] if row["status"] == "ok" else row["status"], numeric=False),
        *(column(title, optional(key, str)) for key, (title, _) in _SETTINGS.items() if len(values[key]) > 1),
        column("latency ms", optional("latency_ms", _number)),
        column("tokens/s", optional("tokens_per_s", _number)),
        column("speed-up", _speedup, numeric=False),
        column("size", optional("weight_bytes", format_bytes)),
        column("zeros", optional("sparsity", "{:.0%}".format)),
        column("int8", optional("int8_share", "{:.0%}".format)),
        column("perplexity", perplexity),
    ]
    return Section(", ".join(words), [column for column in columns if any(column.cells)])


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
    return f"{row['speedup']:.2f}x ({row['speedup_low']:.2f}-{row['speedup_high']:.2f})"


def _protocol(row: Row) -> str:
    return "{windows} windows of {window} tokens of {text} (sha256 {text_sha256:.8})".format(**row)


def _number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, never an exponent for an ordinary value."""
    if value >= 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, digits - len(str(int(value))) + (value < 1))}f}"


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))

"""How each figure of a row reads in a table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.console import format_bytes
from ovbench.results.rows import Row

Cell = Callable[[Row], str | None]

_MOST_LISTED_FAILURES = 12
_DISPENSABLE = ("zeros", "int8", "load s", "compile s")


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


def tabulate(heading: str, rows: Sequence[Row], names: dict[str, Cell], figures: dict[str, Cell]) -> Section:
    """Columns without any value are left out."""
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


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, never an exponent for an ordinary value."""
    if value >= 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, digits - len(str(int(value))) + (value < 1))}f}"


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def shown(key: str, render: Callable[[Any], str] = str) -> Cell:
    return lambda row: None if row[key] is None else render(row[key])


def with_interval(key: str, render: Callable[[float], str]) -> Cell:
    def cell(row: Row) -> str | None:
        if row[key] is None:
            return None
        low, high = row[f"{key}_low"], row[f"{key}_high"]
        is_point = low is None or render(low) == render(high)
        return render(row[key]) + (
            "" if is_point else f" ({render(low).rstrip('%')}-{render(high).rstrip('%')})"
        )

    return cell


def variant_name(row: Row) -> str:
    return row["variant"] + (f" (torch {row['device']})" if row["engine"] == "torch" else "")


def is_summarised(rows: Sequence[Row]) -> bool:
    """Whether so many cases did not run that they are counted, instead of listed."""
    return sum(row["status"] != "ok" for row in rows) > _MOST_LISTED_FAILURES


def label(row: Row) -> str:
    return variant_name(row) + (f" ({row['kernel']} kernel)" if row["kernel"] != "stock" else "")


def protocol(row: Row) -> str:
    return "{windows} windows of {window} tokens of {text} (sha256 {text_sha256:.8})".format(**row)


def speedup(row: Row) -> str | None:
    if row["speedup"] is None:
        return None
    if row["baseline"] == row["variant"] and row["kernel"] == "stock":
        return "reference" if row["engine"] == "torch" else "baseline"
    if row["speedup_low"] is None:
        return f"{row['speedup']:.2f}x" + ("" if row["paired"] else " unpaired")
    if row["speedup_low"] <= 1 <= row["speedup_high"]:
        return "no measurable difference"
    return f"{row['speedup']:.2f}x ({row['speedup_low']:.2f}-{row['speedup_high']:.2f})"


def marked(cell: Cell, texts: Sequence[str]) -> Cell:
    """A perplexity, with its text's number when there are several, and a flag when it is badly degraded."""

    def render(row: Row) -> str | None:
        if row["perplexity"] is None:
            return None
        text = f" [{texts.index(protocol(row)) + 1}]" if len(texts) > 1 else ""
        return f"{'! ' if row['degraded'] else ''}{cell(row)}{text}"

    return render


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _megabytes(count: float) -> str:
    return format_bytes(count * 1e6)


TIMING: dict[str, Cell] = {
    "latency ms": shown("latency_ms", number),
    "tokens/s": shown("tokens_per_s", number),
    "FPS": shown("fps", number),
    "speed-up": speedup,
    "cost of 1M": shown("cost_per_million_tokens", lambda cost: number(cost, 3 if cost >= 0.1 else 5)),
    "size": shown("weight_bytes", format_bytes),
    "zeros": shown("sparsity", _percent),
    "int8": shown("int8_share", _percent),
}
DECODING: dict[str, Cell] = {
    **{f"p{rank} ms": shown(f"p{rank}_ms", number) for rank in (50, 90, 99)},
    "of bandwidth": shown("bandwidth_share", _percent),
    "J/token": shown("joules_per_token", number),
    "load s": shown("load_ms", lambda ms: number(ms / 1000, 2)),
    "compile s": shown("compile_ms", lambda ms: number(ms / 1000, 2)),
    "memory": shown("peak_rss_mb", _megabytes),
    "GPU memory": shown("peak_gpu_reserved_mb", _megabytes),
}
GPU_GAP: dict[str, Cell] = {
    "CPU tokens/s": shown("tokens_per_s", number),
    "GPU tokens/s": lambda row: number(row["tokens_per_s"] * row["gpu_ratio"]),
    "GPU over CPU": shown("gpu_ratio", lambda ratio: f"{number(ratio)}x"),
}
AGREEMENT: dict[str, Cell] = {
    "increase": shown("perplexity_increase", lambda share: f"{share:+z,.{1 if share < 1 else 0}%}"),
    "KL divergence": with_interval("kl_divergence", lambda value: f"{value:.{3 if value < 1 else 2}f}"),
    "same top token": with_interval("top_token_agreement", _percent),
}
TASK: dict[str, Cell] = {
    "score": shown("score", lambda score: number(score, 3)),
    "error": shown("score_error", lambda error: f"+-{number(error, 3)}"),
    "recovered": shown("score_recovered", lambda share: f"{share:.1%}"),
}

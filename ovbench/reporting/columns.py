"""How each figure of a row reads in a table."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.results.fields import FIELDS, Row, known
from ovbench.results.schema import LLAMA_CPP, quantized, with_details
from ovbench.results.speedups import NOT_RESOLVED, SAME
from ovbench.system.console import format_bytes, format_seconds, number
from ovbench.system.terminal import Column

Cell = Callable[[Row], str | None]

_MOST_LISTED_FAILURES = 12
_DISPENSABLE = ("zeros", "int8 math", "load s", "compile s", "goodput", "memory", "active", "prefill ms")
_WIDEST_PLUS_MINUS = 1.35  # From the low end to the high. A wider interval is too lopsided.


@dataclass(frozen=True)
class Section:
    heading: str
    columns: list[Column]
    is_detail: bool = False  # It shows only when asked for, and on the page after the plots.
    scripts: Sequence[str | None] = ()  # The path of each line's.
    has_winner: bool = False  # It is the first line.


def tabulate(
    heading: str, rows: Sequence[Row], names: Mapping[str, Cell], figures: Mapping[str, Cell]
) -> Section:
    """Columns without any value are left out."""
    columns = [
        Column(
            title,
            [cell(row) or "" for row in rows],
            title in figures and title not in ("speed-up", "prefill gain", "decode gain"),
            title in _DISPENSABLE or (title == "latency ms" and _rates_tell_all(rows)),
        )
        for title, cell in {**names, **figures}.items()
    ]
    return Section(
        heading, [column for column in columns if any(column.cells)], scripts=[row.script for row in rows]
    )


def _rates_tell_all(rows: Sequence[Row]) -> bool:
    return all(row.tokens_per_s for row in rows if row.latency_ms)


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def shown(key: str, render: Callable[[Any], str] = str) -> Cell:
    return lambda row: None if row.get(key) is None else render(row.get(key))


def with_interval(key: str, render: Callable[[float], str]) -> Cell:
    def cell(row: Row) -> str | None:
        if row.get(key) is None:
            return None
        low, high = row.get(f"{key}_low"), row.get(f"{key}_high")
        is_point = low is None or render(low) == render(high)
        if is_point:
            return render(row.get(key))
        ends = [render(end).rstrip("%") for end in (low, high)]
        return f"{render(row.get(key))} ({(' to ' if ends[0][0] in '+-' else '-').join(ends)})"

    return cell


def variant_name(row: Row, *details: str) -> str:
    engine = {"torch": f"torch {row.device}", LLAMA_CPP: LLAMA_CPP}.get(row.engine)
    return with_details(row.variant, engine, *details)


def is_summarised(rows: Sequence[Row]) -> bool:
    """Whether so many cases did not run that they are counted, instead of listed."""
    return sum(row.status != "ok" for row in rows) > _MOST_LISTED_FAILURES


def label(row: Row) -> str:
    kernel = [f"{row.kernel} kernel"] * (row.kernel != "stock")
    cache = [f"{row.kv_dtype} cache"] * bool(quantized(row.kv_dtype))
    return variant_name(row, *kernel, *cache, *[f"draft {row.draft}"] * bool(row.draft))


def short_label(row: Row) -> str:
    return (
        variant_name(row)
        + f" {row.kernel}" * (row.kernel != "stock")
        + f", draft {row.draft}" * bool(row.draft)
    )


def change(share: float) -> str:
    return f"{share:+z,.{1 if share < 1 else 0}%}"


def nats(value: float) -> str:
    return f"{value:.{3 if value < 1 else 2}f}"


def model_name(row: Row) -> str:
    return row.model + " with synthetic weights" * bool(row.synthetic)


def setting_of(row: Row) -> str:
    """Of a finding, such as ` at a context of 512 tokens`."""
    batch = f" and a batch of {row.batch}" * ((row.batch or 1) > 1)
    if row.prompts:
        return f" with the prompts of {row.prompts.rpartition(' (')[0] or row.prompts}{batch}"
    return f" at a context of {row.context:,} tokens{batch}" if row.context is not None else ""


def quality_cost(row: Row) -> str:
    increase = row.perplexity_increase
    if increase is None:
        return ", at an unmeasured cost in quality"
    return (
        f", at {increase + 1:.1f} times the perplexity"
        if increase >= 1
        else f", at {increase:+z.1%} perplexity"
    )


def protocol(row: Row) -> str:
    scored = (
        "the assistant's {scored_tokens:,} tokens in {windows}{of}"
        if row.chat
        else "{windows}{of} windows of {window} tokens"
    )
    if row.by_text:
        scored = f"the worst of {', '.join(row.by_text)}, in {{windows}}{{of}} windows"
    of = f" of {row.planned_windows}" * bool(row.planned_windows)
    described = (scored + " of {text} (sha256 {text_sha256:.8})").format(of=of, **row.flat())
    return described + ", each after BOS" * bool(row.windows_start_with_bos)


def recipe_mark(row: Row) -> str | None:
    return "changed" if row.recipe_changes else None


def times(row: Row) -> str:
    """A speed-up in a sentence, never without what is known of its uncertainty."""
    low, high = row.speedup_low, row.speedup_high
    return f"{row.speedup:.2f} times" + (" (no interval)" if low is None else f" ({low:.2f} to {high:.2f})")


def speedup(row: Row) -> str | None:
    if row.speedup is None:
        return None
    if row.is_baseline:
        return "reference" if row.engine == "torch" else "baseline"
    if row.speedup_low is None:
        return f"{row.speedup:.2f}x" + ("" if row.paired else " unpaired")
    interval = f"({row.speedup_low:.2f}-{row.speedup_high:.2f})"
    if row.verdict == NOT_RESOLVED:
        needed = row.seconds_to_resolve
        return f"{NOT_RESOLVED} " + (f"(needs {format_seconds(needed)})" if needed else interval)
    return SAME if row.verdict == SAME else f"{row.speedup:.2f}x {interval}"


def short_speedup(row: Row) -> str | None:
    low, high = row.speedup_low, row.speedup_high
    if row.verdict in (SAME, NOT_RESOLVED):
        return "the same" if row.verdict == SAME else NOT_RESOLVED
    if row.verdict and low and high and high <= _WIDEST_PLUS_MINUS * low:
        return f"{row.speedup:.2f}x \u00b1{math.ceil(100 * (high / known(row.speedup) - 1) - 1e-9)}%"
    return speedup(row)


def marked(cell: Cell, texts: Sequence[str]) -> Cell:
    """A perplexity, with its text's number when there are several, and a flag when it is badly degraded."""

    def render(row: Row) -> str | None:
        if row.perplexity is None:
            return None
        text = f" [{texts.index(protocol(row)) + 1}]" if len(texts) > 1 else ""
        return f"{'! ' if row.degraded else ''}{cell(row)}{text}"

    return render


def memory(row: Row) -> str | None:
    """Of the device that ran it."""
    if row.device in (None, "cpu"):
        return _cell("peak_rss_mb")(row)
    return _cell("peak_gpu_reserved_mb")(row) or _cell("peak_gpu_allocated_mb")(row)


def cells(*keys: str) -> dict[str, Cell]:
    """The columns of these fields, by their labels."""
    return {FIELDS[key].label: speedup if key == "speedup" else _cell(key) for key in keys}


def _cell(key: str) -> Cell:
    return (with_interval if f"{key}_low" in FIELDS else shown)(key, _BY_UNIT.get(FIELDS[key].unit, number))


_BY_UNIT: dict[str, Callable[[float], str]] = {
    "count": "{:,}".format,
    "bytes": format_bytes,
    "MB": lambda count: format_bytes(count * 1e6),
    "long ms": lambda ms: number(ms / 1000, 2),
    "share": "{:.0%}".format,
    "fine share": "{:.1%}".format,
    "change": change,
    "ratio": lambda ratio: f"{number(ratio)}x",
    "margin": lambda error: f"+-{number(error)}",
    "nats": nats,
    "money": lambda cost: number(cost, 3 if cost >= 0.1 else 5),
}
TIMING = cells("latency_ms", "tokens_per_s", "fps", "speedup", "cost_per_million_tokens")
TIMING |= cells("weight_bytes", "active_weight_bytes", "sparsity", "int8_share")
DECODING = cells("p50_ms", "p90_ms", "p99_ms", "bandwidth_share", "joules_per_token") | {"memory": memory}
DECODING |= cells("sparsity", "int8_share", "load_ms", "compile_ms")
GPU_GAP: dict[str, Cell] = {
    "CPU tokens/s": _cell("tokens_per_s"),
    "GPU tokens/s": lambda row: number(known(row.tokens_per_s) * known(row.gpu_ratio)),
    **cells("gpu_ratio"),
}
AGREEMENT = cells("perplexity_increase", "kl_divergence", "top_token_agreement")
TASK = cells("score", "score_error", "score_recovered")
FLIPS = cells("flips", "flips_to_wrong", "flips_to_right", "score_drop")
ANSWERS = cells("answers", "same_answers", "looping_answers", "unended_answers", "broken_json_answers")

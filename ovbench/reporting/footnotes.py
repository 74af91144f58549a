"""What a reader must know beside the tables."""

from collections.abc import Iterator, Sequence

from ovbench.reporting.columns import distinct, is_summarised, label, protocol
from ovbench.results.fields import Row
from ovbench.results.schema import LLAMA_CPP
from ovbench.results.speedups import NOT_RESOLVED

_MOST_LABELS = 6


def footnotes(rows: Sequence[Row]) -> list[str]:
    return [*_general(rows), *_of_method(rows), *_of_quality(rows), *_of_rows(rows)]


def _general(rows: Sequence[Row]) -> Iterator[str]:
    yield from distinct(f"Machine: {row['machine']}." for row in rows if row["machine"])
    yield from distinct(
        f"GPU: {row['gpu']}" + (f", driver {row['gpu_driver']}." if row["gpu_driver"] else ".")
        for row in rows
        if row["gpu"]
    )
    if others := distinct(row["tool"] for row in rows if row["tool"] not in (None, "ovbench")):
        yield (
            f"Rows of {', '.join(others)} were measured by that tool's own method, "
            "and get no speed-up unless --baseline asks."
        )
    if any(row["fps"] and not row["tokens_per_s"] for row in rows):
        yield "FPS is not tokens/s, and a log without the shape of input_ids gives none."
    if any(row["synthetic"] for row in rows):
        yield "Synthetic weights are right for timing, and say nothing of quality."


def _of_method(rows: Sequence[Row]) -> Iterator[str]:
    timed = [row for row in rows if row["latency_ms"] is not None]
    if schedules := distinct(row["schedule"] for row in timed if row["verdict"]):
        yield f"Speed-ups come from paired {' or '.join(schedules)}, with a 95% interval."
    if any(row["verdict"] == NOT_RESOLVED for row in timed):
        yield "Not resolved: it may be faster or slower. Give --precision 1% and that much --time-budget."
    if any(row["paired"] and row["speedup_low"] is None for row in timed):
        yield "One round gives no interval. Use --rounds 3 or more."
    if any(row["paired"] is False for row in timed):
        yield "An unpaired speed-up compares separate runs, so drift of the machine is in it."
    if any(row["speedup"] is None and row["engine"] != "torch" and row["tool"] == "ovbench" for row in timed):
        yield "A row has no speed-up when the baseline has no row with the same settings." + (
            " Two engines are compared in `generate` only." * any(row["engine"] == LLAMA_CPP for row in timed)
        )
    if any(row["int8_share"] == 0 and 0 < (row["weight_bits"] or 0) < 16 for row in timed):
        yield "int8 math: the linear weights that met int8 activations. Compressed weights alone give 0%."
    if any(row["phase"] == "step" for row in timed):
        yield (
            "`step` copies the whole KV cache in and out, which hides much of any gain. `generate` does not."
        )
    if any(row["phase"] == "serve" for row in timed):
        yield (
            "TTFT is the time to the first token and TPOT for each later one, as median / p99. "
            "Goodput is the requests a second that kept the promise."
        )
    if any(row["rate"] and row["verdict"] for row in timed):
        yield "A rate (N/s) sets the throughput, so there the speed-up is of the requests' latency."
    if limits := [row["bandwidth_gb_s"] for row in timed if row["bandwidth_gb_s"]]:
        span = " to ".join(distinct(f"{limit:.0f}" for limit in (min(limits), max(limits))))
        yield f"Of bandwidth: how close reading the weights and cache comes to the memory's {span} GB/s."


def _of_quality(rows: Sequence[Row]) -> Iterator[str]:
    texts = distinct(protocol(row) for row in rows if row["text"])
    for number, text in enumerate(texts, start=1):
        yield f"Perplexity{f' [{number}]' if len(texts) > 1 else ''}: {text}."
    if len(texts) > 1:
        yield "Perplexities with different numbers cannot be compared."
    if any(row["phase"] == "quality" and row["kl_divergence"] is not None for row in rows):
        yield "Increase, KL divergence and top token are against the source. Intervals are 95%, over windows."
    yield from distinct(f"{row['task']}: {row['task_settings']}." for row in rows if row["task_settings"])


def _of_rows(rows: Sequence[Row]) -> Iterator[str]:
    several_models = len({row["model"] for row in rows}) > 1
    counted = is_summarised(rows)
    subjects: dict[str, dict[str, None]] = {}
    for row in rows:
        remarks = [row["sparse_decompression"], *(row["notes"] or "").splitlines()]
        remarks += [f"Warning. {warning}" for warning in (row["warnings"] or "").splitlines()]
        if row["status"] != "ok" and not counted:
            remarks.append(f"{row['workload'] or 'scoring'} {row['status']}. {row['reason']}")
        if row["degraded"]:
            remarks.append(
                f"! Degraded: its perplexity is {row['perplexity_increase']:,.1%} above the source's."
            )
        for remark in filter(None, remarks):
            subjects.setdefault(remark, {})[
                f"{row['model']}/{label(row)}" if several_models else label(row)
            ] = None
    for remark, labels in subjects.items():
        more = f" and {len(labels) - _MOST_LABELS} more" if len(labels) > _MOST_LABELS else ""
        yield f"{', '.join(list(labels)[:_MOST_LABELS])}{more}: {remark}"

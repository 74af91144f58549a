"""What a reader must know beside the tables, the most pressing first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum

from ovbench.reporting.columns import distinct, is_summarised, label, protocol
from ovbench.results.budget import checks_in
from ovbench.results.fields import Row
from ovbench.results.schema import CUT_SHORT, LLAMA_CPP
from ovbench.results.speedups import NOT_RESOLVED
from ovbench.system.console import counted, format_seconds, format_time

MOST_NOTES = 4
_MOST_LABELS = 4
_PAST = {
    "perplexity": "the perplexity is too far above the source's",
    "kl": "the KL divergence is too high",
    "task": "a task drops too far",
    "answers": "too many answers have new faults",
}


class _Bearing(IntEnum):
    FAILURE = 0
    QUALITY = 1
    DOUBT = 2
    CAUTION = 3
    METHOD = 4  # It does not bear on a decision.


_Note = tuple[_Bearing, str]


def circumstances(rows: Sequence[Row]) -> list[str]:
    """Where the figures were measured, and on what text."""
    texts = distinct(protocol(row) for row in rows if row.text)
    return [
        *distinct(f"Machine: {row.machine}." for row in rows if row.machine),
        *distinct(
            f"GPU: {row.gpu}" + (f", driver {row.gpu_driver}." if row.gpu_driver else ".")
            for row in rows
            if row.gpu
        ),
        *(f"Perplexity{f' [{at}]' * (len(texts) > 1)}: {text}." for at, text in enumerate(texts, start=1)),
    ]


def provenance_of(rows: Sequence[Row]) -> list[str]:
    """When they were measured, and with what."""
    times = sorted(row.created for row in rows if row.created)
    span = " to ".join(
        distinct(map(format_time, times[:1] + [last for last in times[-1:] if last[:10] != times[0][:10]]))
    )
    tools = distinct(row.versions or " ".join(filter(None, [row.tool, row.tool_version])) for row in rows)
    return [f"Measured{f' on {span}' * bool(span)} with {'; '.join(filter(None, tools[:_MOST_LABELS]))}."]


def doubts_about(winner: Row, rows: Sequence[Row]) -> list[str]:
    """What disturbed its timing or its baseline's, and what else was noted of it."""
    own = [row for row in rows if row.result == winner.result and row.users == winner.users]
    disturbed = (
        line
        for row in (*own, *(row for row in rows if row.is_baseline))
        for line in (row.warnings or "").splitlines()
    )
    noted = (
        note
        for row in own
        for bearing, note in _remarks(row, False)
        if bearing in (_Bearing.FAILURE, _Bearing.CAUTION)
    )
    return distinct([*disturbed, *noted])


def footnotes(rows: Sequence[Row]) -> list[str]:
    return [note for _, note in _ranked(rows)]


def pressing_notes(rows: Sequence[Row], remedy: str) -> list[str]:
    """The last also says how many are left out, and `remedy` how to see them."""
    ranked = _ranked(rows)
    kept = [note for bearing, note in ranked if bearing < _Bearing.METHOD][:MOST_NOTES]
    hidden = sum(bearing < _Bearing.METHOD for bearing, _ in ranked) - len(kept)
    return [*kept[:-1], f"{kept[-1]} ({remedy} {counted(hidden, 'more note')}.)"] if hidden else kept


def _ranked(rows: Sequence[Row]) -> list[_Note]:
    return sorted([*_of_rows(rows), *_of_figures(rows), *_of_method(rows)], key=lambda note: note[0])


def _of_figures(rows: Sequence[Row]) -> Iterator[_Note]:
    timed = [row for row in rows if row.latency_ms is not None]
    if any(row.synthetic for row in rows):
        yield _Bearing.QUALITY, "Synthetic weights are right for timing, and say nothing of quality."
    # Beside a score that stopped early, or one of another tokenizer, only the increases are shown.
    if len({protocol(row) for row in rows if row.text and not (row.planned_windows or row.token_ratio)}) > 1:
        yield _Bearing.QUALITY, "Perplexities with different numbers cannot be compared."
    if any(row.planned_windows for row in rows):
        yield (
            _Bearing.METHOD,
            "A score of fewer windows stopped once it was clearly within or past the budget.",
        )
    if others := distinct(row.tool for row in rows if row.tool not in (None, "ovbench")):
        yield (
            _Bearing.CAUTION,
            (
                f"Rows of {', '.join(others)} were measured by that tool's own method, "
                "and get no speed-up unless --baseline asks."
            ),
        )
    if any(row.fps and not row.tokens_per_s for row in rows):
        yield _Bearing.CAUTION, "FPS is not tokens/s, and a log without the shape of input_ids gives none."
    if unresolved := [row for row in timed if row.verdict == NOT_RESOLVED]:
        yield _Bearing.CAUTION, f"Not resolved: it may be faster or slower. {_remedy(unresolved, timed)}"
    if any(row.paired and row.speedup_low is None for row in timed):
        yield _Bearing.DOUBT, "One round gives no interval. Use --rounds 3 or more."
    if any(row.paired is False for row in timed):
        yield _Bearing.DOUBT, "An unpaired speed-up compares separate runs, so drift of the machine is in it."
    ours = [row for row in timed if row.engine != "torch" and row.tool == "ovbench" and row.capacity is None]
    drafted = {(row.run, row.variant, row.kernel) for row in ours if row.draft_speedup}
    if any(row.speedup is None and (row.run, row.variant, row.kernel) not in drafted for row in ours):
        across = " Two engines are not compared in `step`." * any(row.engine == LLAMA_CPP for row in ours)
        yield (
            _Bearing.CAUTION,
            f"A row has no speed-up when the baseline has no row with the same settings.{across}",
        )
    if any(row.rate and row.verdict for row in timed):
        yield (
            _Bearing.CAUTION,
            "A rate (N/s) sets the throughput, so there the speed-up is of the requests' latency.",
        )


def _remedy(unresolved: Sequence[Row], timed: Sequence[Row]) -> str:
    sharing = Counter(row.run for row in timed)  # All the rows of a run take turns within its one budget.
    needed = [(row.seconds_to_resolve or 0) * sharing[row.run] for row in unresolved]
    if not (bearable := [seconds for seconds in needed if seconds <= 3600]):
        return "The difference is too small to find within an hour on this machine."
    budget = f"about {format_seconds(max(bearable))} of" if any(bearable) else "more"
    rest = " Some differences are too small even for that." * (bearable != needed)
    return f"Give --precision 1% and {budget} --time-budget.{rest}"


def _of_method(rows: Sequence[Row]) -> Iterator[_Note]:
    timed, notes = [row for row in rows if row.latency_ms is not None], []
    if schedules := distinct(row.schedule for row in timed if row.verdict):
        notes.append(f"Speed-ups come from paired {' or '.join(schedules)}, with a 95% interval.")
    if any(row.int8_share == 0 and 0 < (row.weight_bits or 0) < 16 for row in timed):
        notes.append(
            "int8 math: the linear weights that met int8 activations. Compressed weights alone give 0%."
        )
    if any(row.phase == "step" for row in timed):
        notes.append(
            "`step` copies the whole KV cache in and out, which hides much of any gain. `generate` does not."
        )
    if any(row.phase == "serve" for row in timed):
        notes.append(
            "TTFT is the time to the first token and TPOT for each later one, as median / p99. "
            "Goodput is the requests a second that kept the SLO."
        )
    if limits := [row.bandwidth_gb_s for row in timed if row.bandwidth_gb_s]:
        span = " to ".join(distinct(f"{limit:.0f}" for limit in (min(limits), max(limits))))
        notes.append(
            f"Of bandwidth: how close reading the weights and cache comes to the memory's {span} GB/s."
        )
    if any(row.kl_divergence is not None for row in rows):
        notes.append(
            "The increase in perplexity, the KL divergence and the agreement on the top token are "
            "against the "
            "source. Their intervals are 95%, over windows."
        )
    notes += distinct(f"{row.task}: {row.task_settings}." for row in rows if row.task_settings)
    return ((_Bearing.METHOD, note) for note in notes)


def _of_rows(rows: Sequence[Row]) -> Iterator[_Note]:
    several_models, is_counted = len({row.model for row in rows}) > 1, is_summarised(rows)
    subjects: dict[_Note, dict[str, None]] = {}
    names = {id(row): f"{row.model}/{label(row)}" if several_models else label(row) for row in rows}
    for row in rows:
        for remark in _remarks(row, is_counted):
            subjects.setdefault(remark, {})[names[id(row)]] = None
    everyone = len(set(names.values()))
    for (bearing, text), labels in subjects.items():
        more = f" and {len(labels) - _MOST_LABELS} more" if len(labels) > _MOST_LABELS else ""
        named = "All" if len(labels) == everyone > 2 else ", ".join(list(labels)[:_MOST_LABELS]) + more
        yield bearing, f"{named}: {text}"


def _remarks(row: Row, is_counted: bool) -> Iterator[_Note]:
    if row.status != "ok" and not is_counted:
        yield _Bearing.FAILURE, f"{row.workload or 'scoring'} {row.status}. {row.reason}"
    if row.degraded:
        past = {check.measure for check in checks_in(row) if check.is_past} or {"perplexity"}
        yield (
            _Bearing.QUALITY,
            f"! Degraded: {' and '.join(words for key, words in _PAST.items() if key in past)}.",
        )
    yield from ((_Bearing.DOUBT, f"Warning. {warning}") for warning in (row.warnings or "").splitlines())
    of_method = [row.sparse_decompression, *(row.method_notes or "").splitlines()]
    for note in filter(None, [row.sparse_decompression, *(row.notes or "").splitlines()]):
        usual = _Bearing.METHOD if note in of_method else _Bearing.CAUTION
        yield _Bearing.FAILURE if note == CUT_SHORT.text else usual, note

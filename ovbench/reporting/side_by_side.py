"""One line for each variant, with its prompt, its decoding, its size and its quality."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.reporting import columns
from ovbench.reporting.columns import Cell, cells, shown
from ovbench.results.fields import Row, known
from ovbench.results.schema import CASE_KEYS
from ovbench.system.console import number

_MEASUREMENT = (*CASE_KEYS, "other_settings", "result", "run", "gpu")


@dataclass(kw_only=True)
class Line(Row):
    """A case's last row, which also holds all its rows by their phases."""

    phases: dict[str | None, Row]


def lines_of(rows: Sequence[Row]) -> list[Line]:
    """In the order of their decoding, whose figures the table shows."""
    cases: dict[object, list[Row]] = {
        tuple(map(row.get, _MEASUREMENT)): [] for row in rows if row.phase != "prefill"
    }
    for row in sorted(rows, key=lambda row: row.phase != "prefill"):
        cases.setdefault(tuple(map(row.get, _MEASUREMENT)), []).append(row)
    return [Line(**alike[-1].flat(), phases={row.phase: row for row in alike}) for alike in cases.values()]


def _of_phase(phase: str, cell: Cell) -> Cell:
    return lambda line: cell(line.phases[phase]) if isinstance(line, Line) and phase in line.phases else None


STATUS: dict[str, Cell] = {"status": lambda row: None if row.status == "ok" else row.status}
SPEED: dict[str, Cell] = {
    "prefill ms": _of_phase("prefill", shown("latency_ms", number)),
    "prefill gain": _of_phase("prefill", columns.short_speedup),
    "tokens/s": _of_phase("decode", shown("tokens_per_s", number)),
    "decode gain": _of_phase("decode", columns.short_speedup),
    **cells("cost_per_million_tokens"),
}
SIZE = cells("weight_bytes", "active_weight_bytes") | {"memory": columns.memory}


def quality(rows: Sequence[Row], texts: Sequence[str]) -> dict[str, Cell]:
    """`texts` are all that the report's perplexities are of."""
    are_comparable = not any(row.planned_windows or row.token_ratio or row.by_text for row in rows)

    def perplexity(row: Row) -> str:
        increase = row.perplexity_increase
        if increase is not None and not are_comparable:
            return columns.change(increase)
        return number(known(row.perplexity), 4) + ("" if increase is None else f" {columns.change(increase)}")

    return {
        "perplexity": columns.marked(perplexity, texts),
        **(cells("bits_per_byte") if any(row.reference_model for row in rows) else {}),
        "KL": shown("kl_divergence", columns.nats),
        "top 1": shown("top_token_agreement", "{:.0%}".format),
        **{task: _task_score(task) for row in rows for task in row.task_scores or ()},
        "flips": shown("flips", "{:.0%}".format),
    }


def _task_score(task: str) -> Cell:
    return lambda row: number(row.task_scores[task]) if row.task_scores and task in row.task_scores else None

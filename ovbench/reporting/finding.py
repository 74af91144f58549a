"""A report's finding, in a sentence."""

from collections.abc import Sequence

from ovbench.reporting.columns import label, model_name, quality_cost, setting_of, times
from ovbench.reporting.serving import serving_finding
from ovbench.results.fields import Row, known
from ovbench.results.speedups import NOT_RESOLVED
from ovbench.system.console import number

_VERBS = {"decode": "decodes", "prefill": "reads a prompt", "step": "runs a step"}
_MOST_MODELS = 40


def findings(rows: Sequence[Row]) -> list[str]:
    """One for each model, unless there are very many."""
    by_model: dict[str, list[Row]] = {}
    for row in (row for row in rows if row.status == "ok"):
        by_model.setdefault(row.model, []).append(row)
    return list(filter(None, map(finding, by_model.values()))) if len(by_model) <= _MOST_MODELS else []


def finding(rows: Sequence[Row]) -> str:
    """The largest measurable gain at acceptable quality, and beside it a larger one that costs too much."""
    if served := serving_finding(rows):
        return served
    for phase in _VERBS:
        compared = [row for row in rows if row.phase == phase and row.speedup not in (None, 1)]
        gains = sorted(
            (row for row in compared if known(row.speedup) > 1 and row.verdict in ("faster", None)),
            key=lambda row: -known(row.speedup),
        )
        if gains:
            best = next((row for row in gains if not row.degraded), gains[0])
            top, also = gains[0], ""
            if best is not top:
                elsewhere = setting_of(top) * (setting_of(top) != setting_of(best))
                also = f"; {label(top)} reaches {times(top)}{elsewhere}{quality_cost(top)}"
            return (
                f"On {model_name(best)}{setting_of(best)}, {label(best)} {_VERBS[phase]} {times(best)} "
                f"as fast as {best.baseline}{quality_cost(best)}{also}.{_slower_decoding(best, rows)}"
            )
    if compared := [row for row in rows if row.speedup not in (None, 1)]:
        unresolved = ", and some are not resolved" * any(row.verdict == NOT_RESOLVED for row in compared)
        return (
            f"On {model_name(compared[0])}, no variant is shown to be faster than "
            f"{compared[0].baseline}{unresolved}."
        )
    if decoding := [row for row in rows if row.phase == "decode" and row.tokens_per_s]:
        best = max(decoding, key=lambda row: known(row.tokens_per_s))
        most = ", the most for this model" * (len(decoding) > 1)
        return (
            f"On {model_name(best)}{setting_of(best)}, {label(best)} decodes "
            f"{number(known(best.tokens_per_s))} tokens a second{most}."
        )
    if scored := [row for row in rows if row.perplexity_increase is not None and (row.weight_bits or 0) < 16]:
        best = min(scored, key=lambda row: known(row.perplexity_increase))
        scored = scored if len({row.text_sha256 for row in scored}) == 1 else []
        return (
            f"On {model_name(best)}, {label(best)} "
            f"{'loses the least' if len(scored) > 1 else 'is compressed'}{quality_cost(best)}."
        )
    return ""


def _slower_decoding(best: Row, rows: Sequence[Row]) -> str:
    """A gain in the prompt must not hide a loss in every token after it."""
    for row in rows:
        if (row.result, row.phase, row.verdict) == (best.result, "decode", "slower"):
            return f" But it decodes only {times(row)} as fast."
    return ""

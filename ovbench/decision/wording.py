"""A recommendation in plain sentences. Every format shows these, under their topics."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum

from ovbench.decision.objectives import Objective, is_as_fast, memory_of
from ovbench.reporting import verdicts
from ovbench.reporting.columns import change, label, nats
from ovbench.reporting.serving import fleet_sentence
from ovbench.reporting.terms import SPARSE, form_of
from ovbench.results.budget import checks_in
from ovbench.results.fields import Row, known
from ovbench.results.schema import LLAMA_CPP
from ovbench.results.slo import Slo
from ovbench.results.speedups import NOT_RESOLVED
from ovbench.system.console import format_bytes

_LONG = 1024  # Tokens.
_MOST_EXPLAINED = 3

IsTie = Callable[[Row, Row], bool]  # Of the worse and the better.


class Topic(StrEnum):
    HEADLINE = "What to deploy"
    GAIN = "What it gains"
    COST = "What it costs"
    DOUBT = "How sure that is"
    OTHERS = "The other candidates"
    ALSO = "Also"


Statement = tuple[Topic, str]


def of_winner(
    within: Sequence[Row], baseline: Row | None, goal: Objective, is_tie: IsTie, reference: str
) -> Iterator[Statement]:
    """`within` are those that keep the budget, the best first."""
    winner, *others = within
    yield Topic.HEADLINE, f"Deploy {label(winner)}, the {form_of(winner)} form of {winner.model}."
    compared = goal.gain(winner, baseline) if baseline and baseline is not winner else "."
    yield Topic.GAIN, f"It {goal.verb} {goal.figure(winner)}{compared}"
    if winner is baseline:
        yield (
            Topic.GAIN,
            "No compressed candidate that is known to keep the quality budget is measurably better.",
        )
    if any(goal.cost(row) < goal.cost(winner) for row in others):
        yield Topic.GAIN, "It ties for first place, and has the best quality of those that do."
    elif winner is not baseline and others and not any(is_tie(row, winner) for row in others):
        yield Topic.GAIN, f"Of the candidates that keep the quality budget, it {goal.claim} on this machine."
    if winner.slo:
        limits = Slo.parse(winner.slo).in_words
        yield Topic.GAIN, f"The latency objective (SLO) is {limits}, for 99% of the requests."
    if fleet := fleet_sentence(winner):
        yield Topic.COST, fleet
    yield from (
        (Topic.COST, sentence) for sentence in (*_quality(winner, reference), _size(winner)) if sentence
    )
    yield from ((Topic.DOUBT, sentence) for sentence in _intervals(winner, baseline, goal, reference))
    yield from _of_runner_up(within, goal, is_tie, reference)


def _limit(row: Row, measure: str) -> float | None:
    return next((check.limit for check in checks_in(row) if check.measure == measure), None)


def _against(increase: float) -> str:
    return f"{change(increase).lstrip('+')} higher than" if round(increase, 3) > 0 else "no higher than"


def _quality(row: Row, reference: str) -> Iterator[str]:
    *kinds, last = row.by_text or [""]
    worst = f", on the worst of {', '.join(kinds)} and {last}" * bool(kinds)
    limit = _limit(row, "perplexity")
    yield (
        f"Its perplexity, which says how badly it predicts text, is "
        f"{_against(known(row.perplexity_increase))} {reference}'s{worst}."
        + ("" if limit is None else f" The budget allows {100 * limit:g}% more.")
    )
    if row.kl_divergence is not None:
        allowed = "" if (limit := _limit(row, "kl")) is None else f", where the budget allows {nats(limit)}"
        yield (
            f"It picks the same next token as {reference} {row.top_token_agreement:.0%} of the time. "
            f"The distance between their predictions (KL divergence) is {nats(row.kl_divergence)}{allowed}."
        )
    if (ranges := row.kl_by_position) and (end := ranges[-1])["up_to"] > _LONG:
        yield f"For the last tokens, up to {end['up_to']:,}, that distance is {nats(end['kl_divergence'])}."
    if row.flips is not None:
        yield f"Up to {row.flips:.0%} of a task's questions flip between right and wrong."


def _size(row: Row) -> str:
    sizes = [f"{format_bytes(row.weight_bytes)} of disk"] if row.weight_bytes else []
    sizes += [f"{memory_of(row)} of memory"] if row.peak_rss_mb else []
    return f"It takes {' and '.join(sizes)}." if sizes else ""


def _intervals(row: Row, baseline: Row | None, goal: Objective, reference: str) -> Iterator[str]:
    if baseline and baseline is not row and goal.is_close is is_as_fast and row.speedup_low is not None:
        more = " A longer --time-budget may tell." * (row.verdict == NOT_RESOLVED)
        yield (
            f"With 95% confidence, it is between {row.speedup_low:.2f} and {row.speedup_high:.2f} times "
            f"as fast as {baseline.variant}.{more}"
        )
    low, high = row.perplexity_increase_low, row.perplexity_increase_high
    if low is not None and high is not None and change(low) != change(high):
        yield f"With 95% confidence, its perplexity changes by between {change(low)} and {change(high)}."
    elif row.kl_divergence is not None and not round(row.kl_divergence, 3):
        yield f"Its predictions are {reference}'s, apart from rounding."


def _of_runner_up(
    within: Sequence[Row], goal: Objective, is_tie: IsTie, reference: str
) -> Iterator[Statement]:
    for winner, second in itertools.pairwise(within[:2]):
        increase = _against(known(second.perplexity_increase))
        yield (
            Topic.OTHERS,
            (
                f"The runner-up is {label(second)}. It {goal.verb} {goal.figure(second)}, "
                f"and its perplexity is {increase} {reference}'s."
            ),
        )
        if is_tie(second, winner):
            slower, faster = sorted((winner.speedup or 0, second.speedup or 0))
            # Two intervals part when each is narrower than half of the gap.
            percent = int(50 * (faster / slower - 1)) if goal.is_close is is_as_fast and slower else 0
            remedy = f" --precision {min(percent, 5)}% may settle that." * bool(percent)
            yield Topic.DOUBT, f"The measurements cannot tell it from the runner-up, {label(second)}.{remedy}"


def against_llama_cpp(
    ranked: Sequence[Row], winner: Row, goal: Objective, is_tie: IsTie
) -> Iterator[Statement]:
    """Whoever adds GGUF files runs them today, and so wants the gain over the best of them."""
    rival = next((row for row in ranked if row.engine == LLAMA_CPP), None)
    if not rival or winner.engine == LLAMA_CPP:
        return
    lead = ""
    if goal.is_close is is_as_fast and not is_tie(rival, winner):
        lead = f", so the winner is {known(rival.latency_ms) / known(winner.latency_ms):.2f} times as fast"
    yield Topic.GAIN, f"In llama.cpp, {rival.variant} {goal.verb} {goal.figure(rival)}{lead}."


def of_failing(rows: Sequence[Row]) -> Iterator[Statement]:
    """Those that more text could let in come first."""
    for row in sorted(rows, key=lambda row: row.within_budget is False)[:_MOST_EXPLAINED]:
        verdict = (
            "is past the budget" if row.within_budget is False else "is not known to be within the budget"
        )
        yield Topic.OTHERS, f"{label(row)} {verdict}: {verdicts.why_not_within(row)}"


def of_answers(rows: Sequence[Row], winner: Row | None) -> Iterator[Statement]:
    for row in (row for row in rows if row.answers):
        *clauses, last = verdicts.of_answers(row)
        yield (
            Topic.COST if row is winner else Topic.OTHERS,
            f"For {label(row)}, {', '.join(clauses)}, and {last}.",
        )


def int4_against_sparse(ranked: Sequence[Row], is_tie: IsTie) -> Iterator[Statement]:
    sparse = next((row for row in ranked if (row.sparsity or 0) >= SPARSE), None)
    dense = (row for row in ranked if (row.sparsity or 0) < SPARSE)
    int4 = next((row for row in dense if row.weight_bits and row.weight_bits < 6.5), None)
    if not sparse or not int4:
        return
    ours, theirs = int4.perplexity_increase, sparse.perplexity_increase
    if ours is None or theirs is None or ours >= theirs:
        return
    scores = f"{change(ours)} perplexity against {change(theirs)}"
    beats = f"Dense {label(int4)} beats the fastest sparse variant, {label(sparse)}, in"
    faster, slower = sorted((int4, sparse), key=lambda row: known(row.latency_ms))
    if is_tie(slower, faster):
        yield Topic.OTHERS, f"{beats} quality: {scores}. Their speeds are within the noise."
    elif faster is int4:
        yield Topic.OTHERS, f"{beats} speed and in quality: {scores}."
    else:
        lead = known(int4.latency_ms) / known(sparse.latency_ms)
        yield (
            Topic.OTHERS,
            (
                f"{label(sparse)} decodes {lead:.2f} times as fast as dense {label(int4)}, "
                f"which is better in quality: {scores}."
            ),
        )

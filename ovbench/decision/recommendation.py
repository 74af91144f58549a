"""The best variant within a quality budget, in sentences, and the frontier of speed against quality."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ovbench.decision.across import own_name
from ovbench.decision.objectives import OBJECTIVES, Objective, is_as_fast, memory_of
from ovbench.decision.question import UNTOUCHED, Question
from ovbench.reporting import verdicts
from ovbench.reporting.columns import change, label, nats
from ovbench.reporting.selection import frontier
from ovbench.reporting.serving import fleet_sentence
from ovbench.results.budget import Budget, checks_in
from ovbench.results.fields import Keys, Row, known
from ovbench.results.slo import Slo
from ovbench.results.speedups import paired_ratio
from ovbench.results.store import Record
from ovbench.system.console import format_bytes

_SPARSE = 0.3
_LONG = 1024  # Tokens.
_MOST_EXPLAINED = 3

_IsTie = Callable[[Row, Row], bool]  # Of the worse and the better.


@dataclass(frozen=True)
class Recommendation:
    ranked: list[Row]  # One for each variant, in the objective's order. Those whose timing failed come last.
    winner: Row | None
    on_frontier: list[Row]
    sentences: list[str]

    @property
    def rows(self) -> list[Keys]:
        whole = {row.variant: f"{row.model}/{own_name(row)}" for row in self.ranked if "/" in row.variant}
        return [
            row.flat()
            | {
                "variant": own_name(row),
                "baseline": whole.get(row.baseline or "", row.baseline),
                "on_frontier": row in self.on_frontier,
                "recommended": row is self.winner,
            }
            for row in self.ranked
        ]

    @property
    def best(self) -> Keys | None:
        return next((row for row in self.rows if row["recommended"]), None)


def recommend(
    rows: Sequence[Row],
    budget: Budget,
    objective: str = "decode",
    records: Sequence[Record] = (),
    reference: str = "the source",
) -> Recommendation:
    """With the rows' `records`, two that took turns are held against each other directly."""
    goal, results = OBJECTIVES[objective], {record.shown_path: record.result for record in records}

    def is_tie(worse: Row, better: Row) -> bool:
        lead = None
        if results and goal.workload == "generate":
            lead = paired_ratio(
                results[known(worse.result)], results[known(better.result)], known(better.phase)
            )
        tokens = (worse.token_ratio or 1) / (better.token_ratio or 1)
        return goal.is_close(worse, better, lead and lead.times(tokens))

    judged = sorted(filter(goal.is_judged, at_baselines_pace(rows)), key=goal.cost)
    ranked = [row for row in judged if row.perplexity is not None]
    untimed = [row for row in rows if row.phase == "quality" and row.perplexity is not None]
    passing = [row for row in ranked if budget.is_kept_by([row])]
    sound = [row for row in passing if row.capacity != 0]
    within = _by_merit([row for row in sound if row.has_tokenizer is not False], is_tie)
    unusable = [
        f"{label(row)} cannot be deployed, as its file has no tokenizer."
        for row in sound
        if row not in within
    ]
    found = functools.partial(
        Recommendation, [*ranked, *untimed], next(iter(within), None), frontier(ranked, goal.cost)
    )
    limit = f"{100 * (budget.perplexity or 0):g}% of {reference}'s perplexity"
    if not within:
        unserved = next((row for row in passing if row.capacity == 0), None)
        verdict = (
            f"No variant within {limit} keeps the SLO of "
            f"{Slo.parse(known(unserved.slo)).in_words}, even for one user."
            if unserved
            else f"No variant{' that can be deployed' * bool(unusable)} is known to stay within {limit}."
        )
        return found(
            [
                verdict,
                *unusable,
                *_of_failing([row for row in ranked if row not in passing]),
                *_of_answers(ranked),
            ]
        )
    baseline = next((row for row in judged if row.is_baseline), None)
    sentences = [
        *_of_winner(within, baseline, goal, is_tie, limit),
        *_of_runner_up(within, goal, is_tie),
        *unusable,
        *_of_failing([row for row in ranked[: ranked.index(within[0])] if row not in passing]),
        *_of_answers(ranked),
    ]
    return found(sentences + (_int4_against_sparse(ranked, is_tie) if objective == "decode" else []))


def leaders(rows: Sequence[Row], question: Question, records: Sequence[Record]) -> list[Row]:
    """Whose answers a reader wants: the winner's, and those of the two best that were compressed."""
    found = recommend(rows, question.budget, question.objective, records)
    compressed = [row for row in found.ranked if own_name(row) not in UNTOUCHED]
    return [*filter(None, [found.winner]), *compressed[:2]]


def at_baselines_pace(rows: Sequence[Row]) -> list[Row]:
    """Each time as the baseline's over the paired speed-up, so that times, gains and their order agree.

    A variant's own median has the machine's drift in it, which the speed-up leaves out.
    """
    baselines = {(row.phase, row.variant): row for row in rows if row.is_baseline}
    paced = []
    for row in rows:
        baseline = baselines.get((row.phase, row.baseline or ""))
        if baseline and row.paired and row.phase in ("prefill", "decode"):
            gain = known(row.speedup)
            row = replace(
                row,
                latency_ms=known(baseline.latency_ms) / gain,
                tokens_per_s=known(baseline.tokens_per_s) * gain,
            )
        paced.append(row)
    return paced


def _by_merit(ranked: Sequence[Row], is_tie: _IsTie) -> list[Row]:
    """Among those that cannot be told from the best, the better quality comes first."""
    left, ordered = list(ranked), []
    while left:
        first, *others = left
        tied = [row for row in others if is_tie(row, first) and _is_no_worse(row, first)]
        ordered.append(min([first, *tied], key=_losses))
        left.remove(ordered[-1])
    return ordered


def _losses(row: Row) -> tuple[float, float]:
    """A perplexity below the source's is luck, and no gain."""
    return round(row.kl_divergence or 0, 6), round(max(0, known(row.perplexity_increase)), 6)


def _is_no_worse(row: Row, other: Row) -> bool:
    return all(map(operator.le, _losses(row), _losses(other)))


def _of_winner(
    within: Sequence[Row], baseline: Row | None, goal: Objective, is_tie: _IsTie, limit: str
) -> Iterator[str]:
    winner, *others = within
    claim = "measured best" if any(is_tie(row, winner) for row in others) else f"{goal.claim} on this machine"
    if any(goal.cost(row) < goal.cost(winner) for row in others):
        claim = "has the best quality of those that tie for first"
    gain = goal.gain(winner, baseline) if baseline and baseline is not winner else ""
    yield f"Deploy {label(winner)}. Within {limit}, it {claim}: {goal.figure(winner)}{gain}."
    if winner is baseline:
        yield "That is the baseline: no variant that is known to keep the budget is measurably better."
    if winner.slo:
        yield f"The SLO is {Slo.parse(winner.slo).in_words}, at p99. {fleet_sentence(winner)}".rstrip()
    yield " ".join([_quality(winner), *_further_quality(winner), _size(winner)])


def _quality(row: Row) -> str:
    low, high = (row.get(f"perplexity_increase_{end}") for end in ("low", "high"))
    interval = "" if low is None or change(low) == change(high) else f" ({change(low)} to {change(high)})"
    *kinds, last = row.by_text or [""]
    opening = f"On the worst of {', '.join(kinds)} and {last}, it" if kinds else "It"
    cost = f"{opening} costs {change(known(row.perplexity_increase))} perplexity{interval}"
    if row.kl_divergence is None:
        return f"{cost}."
    return (
        f"{cost}, with a KL divergence of {nats(row.kl_divergence)}. "
        f"It picks the same top token {row.top_token_agreement:.0%} of the time."
    )


def _further_quality(row: Row) -> Iterator[str]:
    checks = checks_in(row)
    if (limit := next((check.limit for check in checks if check.measure == "kl"), None)) is not None:
        yield f"The budget allows a KL divergence of {nats(limit)}."
    if (ranges := row.kl_by_position) and (last := ranges[-1])["up_to"] > _LONG:
        yield f"The last scored tokens, up to {last['up_to']:,}, have {nats(last['kl_divergence'])}."
    if row.flips is not None:
        yield f"Up to {row.flips:.0%} of a task's questions flip between right and wrong."


def _size(row: Row) -> str:
    sizes = [f"{format_bytes(row.weight_bytes)} of disk"] if row.weight_bytes else []
    sizes += [f"{memory_of(row)} of memory"] if row.peak_rss_mb else []
    return f"It takes {' and '.join(sizes)}." if sizes else ""


def _of_runner_up(within: Sequence[Row], goal: Objective, is_tie: _IsTie) -> Iterator[str]:
    if len(within) > 1:
        winner, second = within[:2]
        kl = "" if second.kl_divergence is None else f" and a KL divergence of {nats(second.kl_divergence)}"
        sentence = (
            f"The runner-up is {label(second)}: {goal.figure(second)}, at "
            f"{change(known(second.perplexity_increase))} perplexity{kl}."
        )
        slower, faster = sorted((winner.speedup or 0, second.speedup or 0))
        # Two intervals part when each is narrower than half of the gap.
        percent = int(50 * (faster / slower - 1)) if goal.is_close is is_as_fast and slower else 0
        remedy = f", and --precision {min(percent, 5)}% may settle that" * bool(percent)
        yield sentence + f" The two cannot be told apart{remedy}." * is_tie(second, winner)


def _of_failing(rows: Sequence[Row]) -> Iterator[str]:
    """Those that more text could let in come first."""
    for row in sorted(rows, key=lambda row: row.within_budget is False)[:_MOST_EXPLAINED]:
        verdict = (
            "is past the budget" if row.within_budget is False else "is not known to be within the budget"
        )
        yield f"{label(row)} {verdict}: {verdicts.why_not_within(row)}"


def _of_answers(rows: Sequence[Row]) -> Iterator[str]:
    for row in (row for row in rows if row.answers):
        *clauses, last = verdicts.of_answers(row)
        yield f"For {label(row)}, {', '.join(clauses)}, and {last}."


def _int4_against_sparse(ranked: Sequence[Row], is_tie: _IsTie) -> list[str]:
    sparse = next((row for row in ranked if (row.sparsity or 0) >= _SPARSE), None)
    dense = (row for row in ranked if (row.sparsity or 0) < _SPARSE)
    int4 = next((row for row in dense if row.weight_bits and row.weight_bits < 6.5), None)
    if not sparse or not int4:
        return []
    ours, theirs = int4.perplexity_increase, sparse.perplexity_increase
    if ours is None or theirs is None or ours >= theirs:
        return []
    scores = f"{change(ours)} perplexity against {change(theirs)}"
    faster, slower = sorted((int4, sparse), key=lambda row: known(row.latency_ms))
    if is_tie(slower, faster):
        return [
            f"Dense {label(int4)} beats the fastest sparse variant, {label(sparse)}, in quality: {scores}. "
            "Their speeds are within the noise."
        ]
    if faster is int4:
        return [
            f"Dense {label(int4)} beats the fastest sparse variant, {label(sparse)}, "
            f"in speed and in quality: {scores}."
        ]
    lead = known(int4.latency_ms) / known(sparse.latency_ms)
    return [
        f"{label(sparse)} decodes {lead:.2f} times as fast as dense {label(int4)}, "
        f"which is better in quality: {scores}."
    ]

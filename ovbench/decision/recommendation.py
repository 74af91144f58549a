"""The best variant within a quality budget, and the frontier of speed against quality."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbench.decision import wording
from ovbench.decision.across import own_name
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.question import UNTOUCHED, Question
from ovbench.decision.wording import Statement, Topic
from ovbench.reporting.columns import label
from ovbench.reporting.selection import frontier
from ovbench.results.budget import Budget
from ovbench.results.fields import Keys, Row, known
from ovbench.results.slo import Slo
from ovbench.results.speedups import paired_ratio
from ovbench.results.store import Record


@dataclass(frozen=True)
class Recommendation:
    ranked: list[Row]  # One for each variant, in the objective's order. Those whose timing failed come last.
    winner: Row | None
    on_frontier: list[Row]
    statements: list[Statement]

    @property
    def topics(self) -> dict[Topic, list[str]]:
        found = {topic: [text for about, text in self.statements if about is topic] for topic in Topic}
        return {topic: texts for topic, texts in found.items() if texts}

    @property
    def sentences(self) -> list[str]:
        return [text for texts in self.topics.values() for text in texts]

    def verdict_on(self, row: Row) -> str:
        if self.winner and row.result == self.winner.result:
            return "deploy"
        return {True: "ok", False: "rejected", None: "unclear"}[row.within_budget]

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
    reference: str = "the original model",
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
        (Topic.OTHERS, f"{label(row)} cannot be deployed, as its file has no tokenizer.")
        for row in sound
        if row not in within
    ]
    found = functools.partial(
        Recommendation, [*ranked, *untimed], next(iter(within), None), frontier(ranked, goal.cost)
    )
    limit = f"{100 * (budget.perplexity or 0):g}% of {reference}'s perplexity"
    if not within:
        models = " or ".join(dict.fromkeys(row.model for row in rows))
        unserved = next((row for row in passing if row.capacity == 0), None)
        verdict = (
            f"No form of {models} within {limit} keeps the latency objective of "
            f"{Slo.parse(known(unserved.slo)).in_words}, even for one user."
            if unserved
            else f"No {'deployable ' * bool(unusable)}form of {models} is known to stay within {limit}."
        )
        failing = wording.of_failing([row for row in ranked if row not in passing])
        return found([(Topic.HEADLINE, verdict), *unusable, *failing, *wording.of_answers(ranked, None)])
    baseline = next((row for row in judged if row.is_baseline), None)
    return found(
        [
            *wording.of_winner(within, baseline, goal, is_tie, reference),
            *wording.against_llama_cpp(ranked, within[0], goal, is_tie),
            *unusable,
            *wording.of_failing([row for row in ranked[: ranked.index(within[0])] if row not in passing]),
            *wording.of_answers(ranked, within[0]),
            *(wording.int4_against_sparse(ranked, is_tie) if objective == "decode" else ()),
        ]
    )


def leaders(rows: Sequence[Row], question: Question, records: Sequence[Record]) -> list[Row]:
    """Whose answers a reader wants: the winner's, and those of the two best that were compressed."""
    found = recommend(rows, question.budget, question.objective, records)
    compressed = [row for row in found.ranked if own_name(row) not in UNTOUCHED]
    return [*filter(None, [found.winner]), *compressed[:2]]


def at_baselines_pace(rows: Sequence[Row]) -> list[Row]:
    """Each time as the baseline's over the paired speed-up, so that times, gains and their order agree.

    A variant's own median has the machine's drift in it, which the speed-up leaves out.
    """
    baselines = {(row.phase, row.baseline): row for row in rows if row.is_baseline}
    paced = []
    for row in rows:
        baseline = baselines.get((row.phase, row.baseline))
        if baseline and row.paired and row.phase in ("prefill", "decode"):
            gain = known(row.speedup)
            row = replace(
                row,
                latency_ms=known(baseline.latency_ms) / gain,
                tokens_per_s=known(baseline.tokens_per_s) * gain,
            )
        paced.append(row)
    return paced


def _by_merit(ranked: Sequence[Row], is_tie: wording.IsTie) -> list[Row]:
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

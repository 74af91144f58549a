"""Holds new results against old ones, case by case, for a regression gate."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.results.capacity import bracket
from ovbench.results.namesakes import told_apart
from ovbench.results.schema import AUTO_USERS, Result
from ovbench.results.serving import load_ratio, loads_of
from ovbench.results.speedups import observations, paired_ratio, seconds_to_resolve, verdict
from ovbench.results.statistics import Ratio, separate_runs_ratio
from ovbench.system.console import counted, format_seconds
from ovbench.system.errors import InputError

_SLOWER, _PERPLEXITY = 0.1, 0.01
_HARDWARE = ("cpu", "architecture", "isa", "physical_cores", "usable_cpus", "numa_nodes")
_ASKED = (
    "engine",
    "device",
    "draft",
    "think_time",
    "workload",
    "batch",
    "context",
    "new_tokens",
    "users",
    "rate",
)


@dataclass(frozen=True)
class Change:
    model: str
    variant: str
    kernel: str
    case: str
    measure: str  # A phase, or perplexity.
    verdict: str
    fails: bool
    old: float | None = None
    new: float | None = None
    change: float | None = None  # 0.1 is 10% more time, or perplexity.
    change_low: float | None = None
    change_high: float | None = None


def compare(
    old: Sequence[Result], new: Sequence[Result], slower: float | None, perplexity: float | None
) -> list[Change]:
    """The limits are shares. One that is given fails where it cannot be checked.

    Library versions and weights may differ: that is what a gate is for.
    """
    limits = with_defaults(slower, perplexity)
    old, new = ([result for result in side if not result.answers] for side in (old, new))
    old, new = _with_models_apart(old), _without_superseded(_with_models_apart(new))
    before = _latest([result for result in old if result.status == "ok"])
    after = _latest([result for result in new if result.status == "ok"])
    if not before:
        raise InputError("OLD holds no finished case. Give the results of a run that succeeded.")
    changes: list[Change] = []
    for key, result in before.items():
        if key in after:
            changes += changes_between(result, after[key], *limits)
            continue
        ended = [other for other in new if other.status != "ok" and _request(result) == _request(other)]
        unmatched = [
            other for found, other in after.items() if found not in before and _name(other) == _name(result)
        ]
        if unmatched and not ended:
            raise InputError(_refusal(result, unmatched))
        outcome = f"{ended[-1].status} in NEW: {ended[-1].reason}" if ended else "missing in NEW"
        changes.append(
            Change(*_name(result), _describe(result), result.case.workload or "perplexity", outcome, True)
        )
    if not {_name(result) for result in before.values()} & {_name(result) for result in new}:
        names = ("/".join(_name(results[0])[:2]) for results in (old, new))
        raise InputError(
            "OLD and NEW share no model and variant ({} and {}). Compare runs of one command.".format(*names)
        )
    changes += _only_failed(before.values(), new)
    changes += _unchecked_scores(old, new, changes, is_asked=perplexity is not None)
    if slower is not None and not any(result.rounds for result in before.values()):
        changes.append(Change(*_name(old[0]), "", "time", "not checked: OLD has no timing", True))
    if not changes:
        raise InputError("OLD has neither a timing nor a perplexity. `ovbench report` shows tasks' scores.")
    return changes


def _with_models_apart(results: Sequence[Result]) -> list[Result]:
    """Within each run only, as the weights may change from run to run."""
    runs: dict[str, list[Result]] = {}
    for result in results:
        runs.setdefault(result.run, []).append(result)
    return sorted(itertools.chain(*map(told_apart, runs.values())), key=lambda result: result.created)


def _without_superseded(results: Sequence[Result]) -> list[Result]:
    """A success no longer counts once a later run of the same case has not succeeded."""
    last_miss = {_request(result): result for result in results if result.status != "ok"}
    return [
        result
        for result in results
        if (miss := last_miss.get(_request(result), result)).run == result.run
        or miss.created < result.created
    ]


def with_defaults(slower: float | None, perplexity: float | None) -> tuple[float, float]:
    return _SLOWER if slower is None else slower, _PERPLEXITY if perplexity is None else perplexity


def _only_failed(before: Collection[Result], new: Sequence[Result]) -> Iterator[Change]:
    """Failures in NEW that OLD has no result for."""
    known = {_request(result) for result in (*before, *(row for row in new if row.status == "ok"))}
    for request, result in {_request(row): row for row in new if row.status == "failed"}.items():
        if request not in known:
            measure = result.case.workload or "perplexity"
            yield Change(*_name(result), _describe(result), measure, f"failed in NEW: {result.reason}", True)


def _unchecked_scores(
    old: Sequence[Result], new: Sequence[Result], changes: Sequence[Change], *, is_asked: bool
) -> list[Change]:
    judged = {
        (change.model, change.variant, change.kernel) for change in changes if change.measure == "perplexity"
    }
    causes = {_name(result): "OLD has no score" for result in old if is_asked and result.status == "ok"}
    for side, results in (("NEW", new), ("OLD", old)):
        unscored = (result for result in results if not result.case.workload and result.status != "ok")
        causes |= {_name(result): f"{result.status} in {side}: {result.reason}" for result in unscored}
    return [
        Change(*name, "", "perplexity", f"not checked: {cause}", is_asked)
        for name, cause in causes.items()
        if name not in judged
    ]


def _name(result: Result) -> tuple[str, str, str]:
    return result.case.model, result.case.variant, result.case.kernel


def _conditions(result: Result) -> dict[str, Any]:
    return (
        result.case.flat()
        | {f"machine {key}": getattr(result.machine, key) for key in _HARDWARE}
        | {
            "machine gpu": result.gpu.name if result.gpu else None,
            "synthetic": result.subject.synthetic,
            "int8_form": result.executed.int8_form,
            "tasks": [(score.task, score.settings) for score in result.tasks],
            "scored text, window and windows": result.quality.protocol if result.quality else None,
        }
    )


def _latest(results: Sequence[Result]) -> dict[str, Result]:
    return {repr(_conditions(result)): result for result in results}


def _request(result: Result) -> Hashable:
    """A case that did not run never learnt its other keys from the runtime."""
    return (_name(result), *map(result.case.flat().get, _ASKED))


def _refusal(result: Result, candidates: Sequence[Result]) -> str:
    ours = _conditions(result)
    differences = min(
        (
            [
                f"{key} ({ours.get(key)} and {value})"
                for key, value in _conditions(other).items()
                if value != ours.get(key)
            ]
            for other in candidates
        ),
        key=len,
    )
    return (
        f"{result.case.model}/{result.case.variant} cannot be compared: "
        f"OLD and NEW differ in {', '.join(differences)}. Measure both on one machine, with the same flags."
    )


def _describe(result: Result) -> str:
    case = result.case
    sizes = {"b": case.batch, "u": case.work.users, "r": case.work.rate, "c": case.context, "t": case.threads}
    words = [case.engine, case.device, *(f"{letter}{size}" for letter, size in sizes.items() if size)]
    return " ".join(words) if case.workload else ""


def changes_between(old: Result, new: Result, slower: float, perplexity: float) -> Iterator[Change]:
    def change(measure: str, values: tuple[float, float], ratio: Ratio, found: str, limit: float) -> Change:
        low, high = (None if bound is None else bound - 1 for bound in (ratio.low, ratio.high))
        fails = ratio.value - 1 > limit and (low is None or low > 0)
        return Change(*_name(new), _describe(new), measure, found, fails, *values, ratio.value - 1, low, high)

    if old.quality and new.quality:
        scores = (old.quality.perplexity, new.quality.perplexity)
        found = "the same" if scores[0] == scores[1] else "worse" if scores[1] > scores[0] else "better"
        yield change("perplexity", scores, Ratio(scores[1] / scores[0], None, None), found, perplexity)
    for phase in old.phases:
        if phase not in new.phases:
            yield Change(*_name(new), _describe(new), phase, "missing in NEW", True)
            continue
        is_interleaved = old.case.variant != new.case.variant
        ratio = (is_interleaved and paired_ratio(new, old, phase)) or separate_runs_ratio(
            observations(new, phase), observations(old, phase)
        )
        speedup = ratio.inverse()
        found = _verdict(ratio)
        if is_interleaved and (needed := seconds_to_resolve(speedup, new, phase)):
            found += f" (needs {format_seconds(needed)})"
        yield change(phase, (old.latency_ms(phase), new.latency_ms(phase)), ratio, found, slower)
    if old.case.work.users == AUTO_USERS:
        before, after = (kept.users or 0 if (kept := bracket(loads_of(row))[0]) else 0 for row in (old, new))
        found = "the same" if before == after else "fewer users" if after < before else "more users"
        fails = after < before / (1 + slower)
        yield Change(
            *_name(new),
            _describe(new),
            "capacity",
            found,
            fails,
            before,
            after,
            after / before - 1 if before else None,
        )
    for theirs, ours in itertools.product(loads_of(old), loads_of(new)):
        if theirs.users != ours.users:
            continue
        measure = f"serve, {counted(ours.users, 'user')}" if ours.users else "serve"
        compared = load_ratio(ours, theirs, same_run=old.run == new.run and old is not new)
        if compared and len(ours.finished) / len(ours.requests) >= len(theirs.finished) / len(
            theirs.requests
        ):
            ratio = compared[0]
            found = _verdict(ratio)
            times = (theirs.percentile("total_ms", 50) or 0, ours.percentile("total_ms", 50) or 0)
            yield change(measure, times, ratio, found, slower)
        else:
            yield Change(*_name(new), _describe(new), measure, "requests failed", True)


def _verdict(time_ratio: Ratio) -> str:
    plain = "the same" if time_ratio.value == 1 else "slower" if time_ratio.value > 1 else "faster"
    return verdict(time_ratio.inverse()) or plain

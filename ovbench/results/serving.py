"""The figures of `serve`: latencies, throughput, the SLO, and the capacity."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbench.results.fields import Keys
from ovbench.results.schema import AUTO_USERS, Result, Round, Served, ServedRequest
from ovbench.results.slo import Slo
from ovbench.results.speedups import ratio_keys
from ovbench.results.statistics import Ratio
from ovbench.results.turn_statistics import ratio_of_sums
from ovbench.system.console import number

REQUESTS_FOR_P99 = 100
_OFF_RATE = 0.1
_FALLING_BEHIND = 0.2  # Of the requests that came.
_USUAL_BACKLOG = 4
_RESOLUTION = 20  # Closer than one user in so many, the machine's noise decides.


@dataclass(frozen=True)
class Load:
    """All that a case was seen to do at one count of users, or at its rate."""

    users: int | None
    rounds: list[Round]
    slo: Slo | None

    @cached_property
    def served(self) -> list[Served]:
        return [measured.served for measured in self.rounds if measured.served]

    @cached_property
    def requests(self) -> list[ServedRequest]:
        return [request for part in self.served for request in part.requests]

    @cached_property
    def finished(self) -> list[ServedRequest]:
        return [request for request in self.requests if not request.failure]

    @property
    def seconds(self) -> float:
        return sum(time_slice.seconds for part in self.served for time_slice in part.time_slices)

    @property
    def tokens_per_s(self) -> float:
        return (
            sum(time_slice.tokens for part in self.served for time_slice in part.time_slices) / self.seconds
        )

    def percentile(self, key: str, rank: int) -> float | None:
        values = [value for request in self.finished if (value := getattr(request, key)) is not None]
        if len(values) < 2:
            return next(iter(values), None)
        return float(statistics.quantiles(values, n=100, method="inclusive")[rank - 1])

    @property
    def strain(self) -> float:
        """Of the SLO, at p99. One request that failed breaks it."""
        assert self.slo
        slow = self.slo.strain(self.percentile("ttft_ms", 99), self.percentile("tpot_ms", 99))
        return slow if len(self.finished) == len(self.requests) else math.inf

    @property
    def falls_behind(self) -> bool:
        return any(
            part.backlog > max(_USUAL_BACKLOG, _FALLING_BEHIND * len(part.requests)) for part in self.served
        )

    def figures(self) -> Keys:
        finished, slo = self.finished, self.slo
        row: Keys = {
            "requests": len(self.requests),
            "failed_requests": len(self.requests) - len(finished),
            "preempted_requests": sum(request.preempted for request in self.requests),
            "latency_ms": self.percentile("total_ms", 50),
            **{f"{name}_ms": self.percentile(f"{name}_ms", 50) for name in ("ttft", "tpot")},
            **{f"{name}_p99_ms": self.percentile(f"{name}_ms", 99) for name in ("ttft", "tpot")},
            "tokens_per_s": self.tokens_per_s,
            "requests_per_s": len(self.requests) / self.seconds,
            "prompt_tokens": statistics.fmean(request.prompt_tokens for request in self.requests),
            "output_tokens": statistics.fmean(request.tokens for request in self.requests),
        }
        if slo:
            kept = sum(slo.strain(request.ttft_ms, request.tpot_ms) <= 1 for request in finished)
            row |= {"goodput": kept / self.seconds, "slo_met": self.strain <= 1}
        return row

    def costs(self) -> list[dict[int, tuple[float, int]]]:
        """For each round, by cycle: its time, and the tokens or requests that this is for.

        Arrivals at a rate give every variant the same throughput, so there the latency counts.
        """
        found = []
        for part in self.served:
            latencies: dict[int, list[float]] = {}
            for request in (request for request in part.requests if request.total_ms):
                latencies.setdefault(part.time_slices[request.time_slice].cycle, []).append(
                    request.total_ms or 0
                )
            by_latency = {cycle: (sum(values), len(values)) for cycle, values in latencies.items()}
            by_time = {
                time_slice.cycle: (time_slice.seconds, time_slice.tokens) for time_slice in part.time_slices
            }
            found.append(by_time if self.users else by_latency)
        return found


def loads_of(result: Result) -> list[Load]:
    """The fewest users first."""
    rounds: dict[int | None, list[Round]] = {}
    for measured in result.rounds:
        if measured.served:
            rounds.setdefault(measured.served.users, []).append(measured)
    slo = Slo.parse(result.case.work.slo) if result.case.work.slo else None
    return [Load(users, rounds[users], slo) for users in sorted(rounds, key=lambda users: users or 0)]


def bracket(loads: Sequence[Load]) -> tuple[Load | None, Load | None]:
    """The fewest users that broke the SLO come second, and the most below those first."""
    broken = next((load for load in loads if load.strain > 1), None)
    kept = loads[: loads.index(broken)] if broken else loads
    return (kept[-1] if kept else None), broken


def capacity_step(users: int) -> int:
    """A capacity is settled when so many more users break the SLO."""
    return max(1, users // _RESOLUTION)


def load_ratio(theirs: Load, ours: Load, *, same_run: bool) -> tuple[Ratio, bool] | None:
    """Their cost over ours, and whether the two took turns."""
    costs = {cycle: cost for of_round in theirs.costs() for cycle, cost in of_round.items()}
    pairs = [
        [(costs[cycle], cost) for cycle, cost in of_round.items() if cycle in costs]
        for of_round in ours.costs()
    ]
    if not (theirs.finished and ours.finished):
        return None
    if same_run and any(pairs):
        return ratio_of_sums([pair for pair in pairs if pair]), True
    each = [[cost for of_round in load.costs() for cost in of_round.values()] for load in (theirs, ours)]
    means = [sum(time for time, _ in load) / sum(count for _, count in load) for load in each]
    return Ratio(means[0] / means[1], None, None), False


def serving_keys(result: Result, reference: Result | None) -> Iterator[tuple[Load, Keys, list[str]]]:
    """For each load: the keys of its row, and its notes."""
    loads, of_search, findings = loads_of(result), {}, []
    if result.case.work.users == AUTO_USERS:
        kept, broken = bracket(loads)
        of_search = {"capacity": kept.users if kept else 0, "capacity_broken_at": broken and broken.users}
        findings = list(_of_capacity(kept, broken))
    theirs = {load.users: load for load in loads_of(reference)} if reference else {}
    for load in loads:
        row = {"phase": "serve", "users": load.users, "rounds": len(load.rounds)} | load.figures() | of_search
        if reference is result:
            row |= ratio_keys(Ratio(1.0, 1.0, 1.0), result, result, paired=True)
        elif reference and (other := theirs.get(load.users)):
            found = load_ratio(other, load, same_run=reference.run == result.run)
            row |= ratio_keys(found[0], result, reference, paired=found[1]) if found else {}
        yield load, row, [*findings, *_remarks(load, result.case.work.rate)]


def _of_capacity(kept: Load | None, broken: Load | None) -> Iterator[str]:
    if broken and not kept:
        assert broken.slo
        times = {name: broken.percentile(f"{name}_ms", 99) or 0 for name in ("ttft", "tpot")}
        causes = [
            f"{what} took {number(taken)} ms at p99, and {limit:g} are allowed"
            for what, taken, limit in zip(
                ("the first token", "a later token"), times.values(), broken.slo, strict=True
            )
            if limit and taken > limit
        ]
        yield f"Its capacity is 0, as one user breaks the SLO: {'; '.join(causes) or 'requests failed'}."


def _remarks(load: Load, rate: float | None) -> Iterator[str]:
    count = len(load.requests)
    if failures := [request.failure for request in load.requests if request.failure]:
        yield f"{len(failures)} of {count} requests failed, and have no latency. The first: {failures[0]}"
    if preempted := sum(request.preempted for request in load.requests):
        yield f"{preempted} of {count} requests were preempted, as the cache was full. Raise --cache-size."
    if load.falls_behind:
        yield "It cannot keep up with this rate. The queue grows, so a longer run would be slower still."
    elif rate and abs(count / load.seconds / rate - 1) > _OFF_RATE:
        yield f"By chance, {number(count / load.seconds, 2)} requests came in a second. More --requests help."
    if len(load.finished) < REQUESTS_FOR_P99:
        yield (
            f"A p99 of fewer than {REQUESTS_FOR_P99} requests (marked ~) is about the slowest of them, "
            f"and may be too low. Use --requests {REQUESTS_FOR_P99}."
        )

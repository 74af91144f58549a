"""The figures of one load: latencies, throughput and the SLO."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbench.results.fields import Keys
from ovbench.results.schema import Result, Round, Served, ServedRequest
from ovbench.results.slo import Slo
from ovbench.results.statistics import Ratio
from ovbench.results.turn_statistics import ratio_of_sums
from ovbench.system.console import number

REQUESTS_FOR_P99 = 100
_MOST_CAUSES = 5
_OFF_RATE = 0.1
_FALLING_BEHIND = 0.2  # Of the requests that came.
_USUAL_BACKLOG = 4
_LEAST_FOR_A_TAIL = 4
_DRIFT = 1.05  # Between two processes that do the same.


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
    def has_pauses(self) -> bool:
        return any(part.has_pauses for part in self.served)

    @property
    def sent(self) -> int:
        return len(self.requests) + sum(part.unanswered for part in self.served)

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
        seen = float(statistics.quantiles(values, n=100, method="inclusive")[rank - 1])
        # People queue in rare bursts, which a short run mostly misses.
        if rank == 99 and self.has_pauses and _LEAST_FOR_A_TAIL <= len(values) < 2 * REQUESTS_FOR_P99:
            threshold, excess, _ = _tail_of(values)
            return max(seen, threshold + excess)
        return seen

    @property
    def strain(self) -> float:
        """Of the SLO, at p99. One request that failed breaks it."""
        assert self.slo
        slow = self.slo.strain(self.percentile("ttft_ms", 99), self.percentile("tpot_ms", 99))
        return slow if len(self.finished) == len(self.requests) else math.inf

    def strain_bounds(self) -> tuple[float, float]:
        """Between which more requests would probably put it."""
        assert self.slo
        if len(self.finished) < len(self.requests):
            return math.inf, math.inf
        bounds = [_p99_bounds(shares) for shares in self._shares_of_limits() if shares]
        low, high = (max(ends) for ends in zip(*bounds, (0, 0), strict=True))
        return min(low, self.strain) / _DRIFT, max(high, self.strain) * _DRIFT

    @property
    def verdict(self) -> bool | None:
        """Whether it keeps the SLO, once more requests cannot change that."""
        planned = max(REQUESTS_FOR_P99, self.sent)
        late = (sum(share > 1 for share in shares) for shares in self._shares_of_limits())
        if self.strain == math.inf or max(late) > math.ceil(planned / 100):
            return False
        may_tell = len(self.finished) >= _LEAST_FOR_A_TAIL and not self.has_pauses
        return True if may_tell and self.strain_bounds()[1] <= 1 else None

    def _shares_of_limits(self) -> Iterator[list[float]]:
        assert self.slo
        for key, limit in self.slo._asdict().items():
            times = (getattr(request, key) for request in self.finished)
            yield [time / limit for time in times if limit and time is not None]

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
            "requests_per_s": self.sent / self.seconds,
            "prompt_tokens": statistics.fmean(request.prompt_tokens for request in finished or self.requests),
            "output_tokens": statistics.fmean(request.tokens for request in finished or self.requests),
            "short_requests": sum(request.is_short for request in finished),
            "tokens_per_pass": self.served[-1].tokens_per_pass,
            "cache_tokens": self.served[-1].cache_tokens,
        }
        if slo:
            kept = sum(slo.strain(request.ttft_ms, request.tpot_ms) <= 1 for request in finished)
            row |= {"goodput": kept / len(self.requests) * row["requests_per_s"], "slo_met": self.strain <= 1}
        return row

    def costs(self) -> list[dict[int, tuple[float, int]]]:
        """For each round, by cycle: its time, and the tokens or requests that this is for.

        Arrivals at a rate, and pauses, give every variant the same throughput, so there the latency counts.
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
            found.append(by_time if self.users and not part.has_pauses else by_latency)
        return found


def loads_of(result: Result) -> list[Load]:
    """The fewest users first."""
    rounds: dict[int | None, list[Round]] = {}
    for measured in result.rounds:
        if measured.served:
            rounds.setdefault(measured.served.users, []).append(measured)
    slo = Slo.parse(result.case.work.slo) if result.case.work.slo else None
    return [Load(users, rounds[users], slo) for users in sorted(rounds, key=lambda users: users or 0)]


def _tail_of(values: Sequence[float]) -> tuple[float, float, int]:
    """An exponential tail over the slowest quarter: its start, the way from there to p99, and its size."""
    count = max(_LEAST_FOR_A_TAIL - 1, len(values) // 4)
    threshold, *tail = sorted(values)[-count - 1 :]
    return threshold, (statistics.fmean(tail) - threshold) * math.log(100 * count / len(values)), count


def _p99_bounds(values: Sequence[float]) -> tuple[float, float]:
    """Neighbours share a queue, so two count as one."""
    from scipy.special import chdtri

    if len(values) < _LEAST_FOR_A_TAIL:
        return min(values), 2 * max(values)
    threshold, excess, count = _tail_of(values)
    low, high = (threshold + excess * count / float(chdtri(count, chance)) for chance in (0.025, 0.975))
    return low, high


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


def remarks_on(load: Load, rate: float | None) -> Iterator[str]:
    count = len(load.requests)
    if failures := Counter(request.failure for request in load.requests if request.failure):
        causes = " ".join(f"{times:,}: {cause}" for cause, times in failures.most_common(_MOST_CAUSES))
        yield f"{failures.total()} of {count} requests failed, and have no latency. {causes}"
    if short := [request.tokens for request in load.finished if request.is_short]:
        yield (
            f"{len(short)} of {count} answers were short, with {number(statistics.fmean(short))} tokens on "
            "average. The load was lighter than what was asked for."
        )
    if preempted := sum(request.preempted for request in load.requests):
        yield f"{preempted} of {count} requests were preempted, as the cache was full. Raise --cache-size."
    if rate and load.falls_behind:
        yield "It cannot keep up with this rate. The queue grows, so a longer run would be slower still."
    elif rate and abs(count / load.seconds / rate - 1) > _OFF_RATE:
        yield f"By chance, {number(count / load.seconds, 2)} requests came in a second. More --requests help."
    if load.sent > count and load.verdict is False:
        yield "A load that broke the SLO was stopped early, so its figures are of few requests."
    elif len(load.finished) < REQUESTS_FOR_P99:
        basis = "comes from" if load.has_pauses else "is about"
        yield (
            f"A p99 of fewer than {REQUESTS_FOR_P99} requests (marked ~) {basis} the slowest of them, "
            f"and may be too low. Use --requests {REQUESTS_FOR_P99}."
        )

"""The method of `serve`: which loads are served next, and when to stop."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ovbench.bench.timing.forecast import loading_seconds, pass_seconds
from ovbench.bench.timing.loaded import Loaded, Slice
from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.timing.trial import Group, Trial
from ovbench.bench.workloads.serve.capacity import next_users
from ovbench.bench.workloads.serve.time_slices import LEAST_REQUESTS, Allowance, serve_by_turns
from ovbench.engines.sessions import Call
from ovbench.results.capacity import bracket
from ovbench.results.schema import AUTO_USERS, MOST_USERS
from ovbench.results.serving import Load, load_ratio, loads_of
from ovbench.system.console import number, say
from ovbench.system.errors import OvbenchError
from ovbench.system.machine import available_memory

_WISHED_SHARE, _WISHED_SHARE_OF_A_SEARCH = 0.3, 0.8  # Of its time, for more requests than the least.
_STEPS_OF_A_SEARCH = 3  # That want those.

_Rounds = Iterator[Sequence[Group]]


class LoadMethod(Method):
    def __init__(self, timing: Timing, requests: int | None) -> None:
        super().__init__(timing)
        self._requests, self._seconds = requests, 0.0  # The second is of the last round.
        self._work = timing.trials[0].result.case.work
        self._searches = self._work.users == AUTO_USERS
        self._steps = (_STEPS_OF_A_SEARCH if self._searches else 1) * (timing.schedule.rounds or 1)

    def expected_seconds(self) -> float:
        def of_a_round(trial: Trial) -> float:
            load = trial.setup.load
            each = pass_seconds(trial, Call.PROMPT) + load.new_tokens * pass_seconds(trial, Call.TOKEN)
            return loading_seconds(trial) + each * (self._requests or LEAST_REQUESTS)

        return self._steps * sum(map(of_a_round, self.timing.trials))

    def rounds(self) -> _Rounds:
        yield from self._search() if self._searches else self._serve(self.timing.trials)
        done = 1
        while done < (self.timing.schedule.rounds or 1) or (self._is_loose() and self._has_time(done)):
            yield from self._repeat()
            done += 1

    def cycles(self, company: Sequence[Loaded]) -> Iterator[dict[Loaded, Slice]]:
        timing, share = self.timing, len(company) / len(self._due)
        wished = (
            (_WISHED_SHARE_OF_A_SEARCH if self._searches else _WISHED_SHARE) * timing.allotted / self._steps
        )
        seconds = (
            timing.schedule.seconds,
            share * wished * bool(timing.schedule.seconds),
            share * self._left,
        )
        return serve_by_turns(
            company, Allowance(self._requests, self._searches and not self._requests, *seconds)
        )

    def samples(self, loaded: Loaded) -> dict[str, Any] | None:
        """Its requests are in its last report."""
        turns = [turn for turn in loaded.turns if turn.asked.call is Call.REQUEST]
        if not turns or len(time_slices := loaded.report["served"].time_slices) < len(turns):
            return None
        for time_slice, turn in zip(time_slices, turns, strict=True):
            time_slice.cycle = turn.cycle
        return {"phases": {}}

    def progress(self, company: Sequence[Loaded]) -> str:
        counts = (sum(turn.timed.requests for turn in loaded.turns) for loaded in company)
        return f"{max(counts, default=0)} requests so far"

    def _serve(self, trials: Group) -> _Rounds:
        self._due, self._left, started = trials, self.timing.budget.seconds_left, time.monotonic()
        if trials:
            say(f"Serving {' and '.join(dict.fromkeys(str(trial.setup.load) for trial in trials))} ...")
            yield [[trial for trial in group if trial in trials] for group in self.timing.groups]
        self._seconds = time.monotonic() - started
        for trial in (trial for trial in trials if not trial.has_ended):
            with trial.working():
                self._save(trial)

    def _save(self, trial: Trial) -> None:
        plan, (*earlier, last) = trial.setup.load, trial.result.rounds
        assert last.served
        if all(request.failure for request in last.served.requests) and not earlier:
            trial.result.rounds = []
            raise OvbenchError(f"Every request failed. {last.served.requests[0].failure}")
        plan.requests = len(last.served.requests) + last.served.unanswered
        last.served.cache_tokens = trial.setup.cache_tokens()
        script = trial.write_script(
            Load(plan.users, [last], None).figures(), f"_u{plan.users}" * self._searches
        )
        last.served.script = script.name if script else None
        trial.record.save_unfinished("not all its loads were served")
        (load,) = (load for load in loads_of(trial.result) if load.users == plan.users)
        say(f"{trial.result.case.short_name}, {plan}: {_describe(load)}.")

    def _search(self) -> _Rounds:
        timing = self.timing
        seats = self._work.batched_tokens if self._work.think_time is None else None
        most = dict.fromkeys(timing.trials, min(MOST_USERS, seats or MOST_USERS))
        while True:
            due = [trial for trial in timing.trials if _aim(trial, most)]
            if not due or (self._seconds and not timing.budget.allows(self._seconds)):
                break
            yield from self._serve(due)
        for trial in timing.trials:
            kept, broken = bracket(loads_of(trial.result))
            if kept and trial in due:
                known = f"between {kept.users} and {broken.users}" if broken else f"{kept.users} or more"
                trial.record.note(f"The time ran out: its capacity is {known}. Raise --time-budget.")
            elif kept and not broken:
                trial.record.note(
                    f"It keeps the SLO for {kept.users} users, and no more were tried. "
                    "Memory, --batched-tokens or the most that ovbench tries is the limit."
                )

    def _repeat(self) -> _Rounds:
        counts = {trial: [load.users for load in loads_of(trial.result)] for trial in self.timing.trials}
        for users in sorted(
            {users for count in counts.values() for users in count}, key=lambda users: users or 0
        ):
            due = [trial for trial in self.timing.trials if users in counts[trial]]
            for trial in due:
                trial.setup.load.users = users
            yield from self._serve(due)

    def _is_loose(self) -> bool:
        precision = self.timing.schedule.precision or math.inf
        ratios = (
            found[0]
            for baseline, *others in self.timing.groups
            for theirs in loads_of(baseline.result)
            for ours in (
                load for other in others for load in loads_of(other.result) if load.users == theirs.users
            )
            if (found := load_ratio(theirs, ours, same_run=True)) and found[1]
        )
        return any(math.sqrt((ratio.high or math.inf) / (ratio.low or 1)) - 1 > precision for ratio in ratios)

    def _has_time(self, done: int) -> bool:
        timing = self.timing
        if timing.budget.allows(self._seconds * max(len(loads_of(trial.result)) for trial in timing.trials)):
            return True
        for trial in timing.trials:
            trial.record.note(timing.schedule.ran_out(f"round {done + 1}"))
        return False


def _aim(trial: Trial, most: dict[Trial, int]) -> bool:
    """Sets its next count of users, as far as memory allows. False when there is none."""
    loads, think_time = loads_of(trial.result), trial.result.case.work.think_time
    while users := next_users(loads, most[trial], trial.setup.load.batched_tokens, think_time):
        trial.setup.load.users = users
        if users == 1 or trial.setup.memory_needed() <= available_memory():
            return True
        most[trial] = users * 7 // 8
        if bracket(loads)[1]:
            break
    return False


def _describe(load: Load) -> str:
    first, later = (load.percentile(key, 99) for key in ("ttft_ms", "tpot_ms"))
    latencies = f"; p99 {number(first or 0)} ms" * bool(
        first
    ) + f" and {number(later or 0)} ms a token" * bool(later)
    verdict = "" if not load.slo else ", within the SLO" if load.strain <= 1 else ", past the SLO"
    return f"{number(load.tokens_per_s)} tokens/s{latencies}{verdict}"

"""One phase of one round: how many passes a turn has, when there are enough, and their samples."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ovbench.bench.timing.loaded import Loaded, Slice, running
from ovbench.bench.timing.schedule import USUAL_ROUNDS
from ovbench.engines.looping import LEAST_STEPS
from ovbench.engines.sessions import Call, Timed
from ovbench.results.schema import Samples
from ovbench.system.topology import last_level_cache_bytes

_TURN_MS = 10  # Shorter passes come several to a turn, so that waking up counts for little.
_LONGEST_TURN_MS = 200  # Of the slowest case, when it makes as many.
_USUAL_CACHE_BYTES = 128 << 20
_REFILL_BYTES_A_MS = 1e7


@dataclass(frozen=True)
class Phase:
    """It becomes a row."""

    name: str
    call: Call
    seconds: float  # Timed in a round, for the average case.
    rounds: int = USUAL_ROUNDS
    least_cycles: int = LEAST_STEPS
    wished_cycles: int = 0  # As far as its share allows.
    share: float = 1  # Of the time, for more than the least cycles of one round.
    typical: Callable[[list[float]], float] = statistics.median  # Of its passes, for the tokens a second.


def take_turns(company: Sequence[Loaded], phase: Phase, wish_seconds: float) -> Iterator[dict[Loaded, Slice]]:
    """All make the same passes, so that a pair has caches of one length."""
    started = time.monotonic()
    yield dict.fromkeys(running(company), sizing := Slice(phase.name, phase.call, 1))
    if not (company := running(company)) or company[0].turns[-1].timed.whole_run_passes:
        return
    asked, cycles, passes, seconds = _turn_size(company, sizing), 0, 1, 0.0
    if asked == sizing:  # Where one pass is a whole turn anyway, the first counts.
        cycles, seconds = 1, _last_seconds(company)
    else:
        for loaded in company:
            loaded.turns.pop()
    length = max(loaded.length for loaded in company) if phase.call is Call.TOKEN else 1
    while company:
        has_whole_generations = passes >= length and passes % length < asked.untimed + asked.count
        may_go_on = (time.monotonic() - started) * (cycles + 1) < wish_seconds * cycles
        wanted = max(phase.least_cycles, phase.wished_cycles * may_go_on)
        if has_whole_generations and cycles >= wanted and seconds >= phase.seconds:
            return
        yield dict.fromkeys(company, asked)
        company, cycles, passes = running(company), cycles + 1, passes + asked.untimed + asked.count
        seconds += _last_seconds(company)


def samples_of(loaded: Loaded, phase: Phase, *, are_paired: bool) -> Samples | None:
    if not (turns := [turn for turn in loaded.turns if turn.asked.phase == phase.name]):
        return None
    timed, tokens = Timed(), loaded.trial.setup.tokens_a_pass(phase.call)
    for turn in turns:
        timed.add(turn.timed.last(len(turn.latencies_ms)))
    samples, turns_ms = timed.samples(tokens, phase.typical), [turn.pass_ms for turn in turns]
    if turns[-1].timed.side_by_side_ms:
        samples.tokens_per_s = 1000 * tokens / statistics.median(turns_ms)
    if are_paired:
        samples.cycles, samples.turns_ms = [turn.cycle for turn in turns], turns_ms
    return samples


def _last_seconds(company: Sequence[Loaded]) -> float:
    turns = (loaded.turns[-1] for loaded in company)
    return statistics.fmean([turn.pass_ms * len(turn.latencies_ms) / 1000 for turn in turns] or [0])


def _turn_size(company: Sequence[Loaded], sizing: Slice) -> Slice:
    """Its untimed passes bring a small model back into the cache."""
    times = [loaded.turns[-1].pass_ms for loaded in company]
    count = max(1, min(math.ceil(_TURN_MS / min(times)), int(_LONGEST_TURN_MS / max(times))))
    warms = len(company) > 1 and any(map(_gains_from_cache, company))
    return sizing._replace(count=count, untimed=max(2, count // 4) * warms)


def _gains_from_cache(loaded: Loaded) -> bool:
    weights = loaded.trial.result.subject.weight_bytes or 0
    fits = 0 < weights <= 2 * (last_level_cache_bytes() or _USUAL_CACHE_BYTES)
    return fits and weights / _REFILL_BYTES_A_MS > loaded.turns[-1].pass_ms / 200

"""The session of a generation or a step, on any engine's generator."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ovbench.engines.sessions import Call, Timed
from ovbench.results.schema import Kind
from ovbench.system import memory
from ovbench.system.energy import Meter

WARM_STEPS = 3  # A CUDA graph is recorded on the second call, and replayed from the third.
LEAST_STEPS = 5

Work = Callable[[], object]


class Generator(Protocol):
    """Greedy, with no early stop."""

    def reset(self) -> None: ...

    def prefill(self, prompt: np.ndarray) -> None:
        """From the prompt to the first new token."""

    def decode(self) -> None:
        """The next token."""

    def rewinder(self) -> Work | None:
        """Just after the prompt: what brings the generation back here without running it again."""

    def generated(self) -> list[list[int]]:
        """The new tokens of each sequence."""


def wall_clock(work: Work) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def random_prompt(vocabulary: int, batch: int, context: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(vocabulary, size=(batch, context))


class Loop:
    """A step is a generation of one timed token, whose prompt is one token shorter than its context."""

    worker = None
    dump_graph: Callable[[str], None]
    _done: int  # Of the generation's timed tokens.
    _rewind: Work | None

    def __init__(
        self,
        generator: Generator,
        prompt: Callable[[int], np.ndarray],  # For a seed.
        new_tokens: int,
        describe: Callable[[], dict[str, Any]],
        meter: Meter | None,
        clock: Callable[[Work], float] = wall_clock,
    ) -> None:
        self._generator, self._prompt, self._length = generator, prompt, new_tokens - 1
        self._describe, self._meter, self._clock = describe, meter, clock
        self._seed, self._generated = 0, list[list[int]]()
        self._prefill()
        self._decode(WARM_STEPS)
        self._done = self._length if self._rewind else self._done

    def ready(self) -> int:
        return self._length

    def run(self, call: Call, count: int) -> Timed:
        if call is Call.TOKEN:
            return self._decode(count)
        timed = Timed()
        for _ in range(count):
            self._seed += 1  # A new prompt each time, which no prefix cache knows.
            timed.add(self._prefill())
        return timed

    def report(self) -> dict[str, Any]:
        return {"tokens": self._generated or None} | self._describe()

    def idle_mb(self, reads_all: bool) -> float:
        return memory.idle_mb(lambda: self._decode(1), reads_all)

    def one_round(self, kind: Kind, seconds: float) -> dict[str, Any]:
        """What a script prints."""
        prompts, steps, deadline = Timed(), Timed(), time.monotonic() + seconds
        batch, context = self._prompt(0).shape
        if kind is Kind.STEP:
            steps.add(self._decode(LEAST_STEPS))
            while (left := deadline - time.monotonic()) > 0:
                steps.add(self._decode(math.ceil(500 * left / statistics.fmean(steps.latencies_ms))))
            return {"phases": {"step": steps.samples(batch, statistics.median)}} | self.report()
        while not steps.latencies_ms or time.monotonic() < deadline:
            prompts.add(self.run(Call.PROMPT, 1))
            steps.add(self._decode(self._length))
        phases = {
            "prefill": prompts.samples(batch * context, statistics.median),
            "decode": steps.samples(batch, statistics.fmean),
        }
        return {"phases": phases} | self.report()

    def _prefill(self) -> Timed:
        prompt = self._prompt(self._seed)
        self._generator.reset()
        timed = self._time(lambda: self._generator.prefill(prompt), 1)
        self._done, self._rewind = 0, self._generator.rewinder()
        return timed

    def _decode(self, count: int) -> Timed:
        timed = Timed()
        while left := count - len(timed.latencies_ms):
            if self._done == self._length:
                (self._rewind or self._prefill)()
                self._done = 0
            steps = min(left, self._length - self._done)
            timed.add(self._time(self._generator.decode, steps))
            self._done += steps
            if self._done == self._length and not self._generated:
                self._generated = self._generator.generated()
        return timed

    def _time(self, work: Work, repeats: int) -> Timed:
        before = self._meter.joules() if self._meter else 0.0
        latencies = [self._clock(work) for _ in range(repeats)]
        if not self._meter:
            return Timed(latencies)
        return Timed(latencies, self._meter.joules() - before, self._meter.least_seconds)

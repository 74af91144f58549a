"""ovbench's own generation loop. Its process serves a session, or for a script runs one round alone."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ovbench.engines.commands import Argument, Command, Figure, Program
from ovbench.engines.workloads import WARM_STEPS, Session, Timed, time_workload
from ovbench.errors import Skipped, explain
from ovbench.results.schema import Case
from ovbench.system import memory
from ovbench.system.energy import Meter
from ovbench.system.processes import CONNECTION_VARIABLE
from ovbench.system.workers import Worker, answer_calls, started_worker

PYTHON = Program("python3", "PYTHON", Path(sys.executable), "Install Python and ovbench.")
_WORK = ("workload", "batch", "context", "new_tokens")

Work = Callable[[], object]
Values = Mapping[str, Argument | int | None]  # True is a flag alone; False and None leave it out.


class Generator(Protocol):
    """Greedy, with no early stop and no prefix cache."""

    def reset(self) -> None: ...

    def prefill(self, prompt: np.ndarray) -> None:
        """From the prompt to the first new token."""

    def decode(self) -> None:
        """The next token."""

    def rewinder(self) -> Work:
        """Just after the prompt: what brings the generation back here without running it again."""


def wall_clock(work: Work) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


@dataclass
class Loop:
    """A session in this process."""

    report: Callable[[], dict[str, Any]]
    meter: Meter | None
    clock: Callable[[Work], float] = wall_clock
    dump_graph: Callable[[str], None] | None = None
    worker = None

    def stepping(self, step: Work, rewind: Work) -> "Loop":
        self._step, self._rewind, self._length = step, rewind, 1
        self._done = 0
        self.next_token(WARM_STEPS)
        return self

    def generating(
        self, generator: Generator, prompt: np.ndarray, new_tokens: int, *, rewinds: bool
    ) -> "Loop":
        self._generator, self._prompt = generator, prompt
        self._step, self._rewind, self._length = generator.decode, self.prefill, new_tokens - 1
        self.prefill()
        if rewinds:
            self._rewind = generator.rewinder()
        self.next_token(WARM_STEPS)
        self._done = self._length if rewinds else self._done
        return self

    def ready(self) -> int:
        return self._length

    def prefill(self, count: int = 1) -> Timed:
        timed, self._done = Timed(), 0
        for _ in range(count):
            self._generator.reset()
            timed.add(self._time(lambda: self._generator.prefill(self._prompt), 1))
        return timed

    def next_token(self, count: int = 1) -> Timed:
        timed = Timed()
        while left := count - len(timed.latencies_ms):
            if self._done == self._length:
                self._rewind()
                self._done = 0
            steps = min(left, self._length - self._done)
            timed.add(self._time(self._step, steps))
            self._done += steps
        return timed

    def idle_mb(self) -> float:
        return memory.idle_mb(self.next_token)

    def _time(self, work: Work, repeats: int) -> Timed:
        before = self.meter.joules() if self.meter else 0.0
        latencies = [self.clock(work) for _ in range(repeats)]
        if not self.meter:
            return Timed(latencies)
        return Timed(latencies, self.meter.joules() - before, self.meter.least_seconds)


@dataclass(frozen=True)
class Remote:
    """A session in a worker process."""

    worker: Worker

    def ready(self) -> int:
        length = self.worker.call("ready")
        self.worker.watch_reads()
        return length

    def prefill(self, count: int = 1) -> Timed:
        return self.worker.call("prefill", count)

    def next_token(self, count: int = 1) -> Timed:
        return self.worker.call("next_token", count)

    def report(self) -> dict[str, Any]:
        return {**self.worker.call("report"), "log": self.worker.log()}


@contextlib.contextmanager
def remote_session(name: str, command: list[str], folder: Path) -> Iterator[Remote]:
    with started_worker(name, command, folder) as worker:
        yield Remote(worker)


def loop_command(engine: str, case: Case, seconds: int, values: Values) -> Command:
    shared = {f"--{key.replace('_', '-')}": getattr(case, key) for key in _WORK} | {"--seconds": seconds}
    phases = ("step",) if case.workload == "step" else ("prefill", "decode")
    return engine_command(engine, "Prints each phase's latencies as JSON.", {**shared, **values}, phases)


def engine_command(engine: str, comment: str, values: Values, figures: Sequence[str]) -> Command:
    flags: list[list[Argument]] = [
        [flag] if value is True else [flag, str(value) if isinstance(value, int) else value]
        for flag, value in values.items()
        if value is not None and value is not False
    ]
    return Command(
        comment,
        [["-m", "ovbench.engines", engine], *flags],
        list(map(Figure.in_json, figures)),
        prints_json=True,
    )


def loop_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workload", choices=("step", "generate"), required=True)
    for count in ("--batch", "--context", "--seconds"):
        parser.add_argument(count, type=int, required=True)
    parser.add_argument("--new-tokens", type=int, default=1)
    parser.add_argument(
        "--rewind", action="store_true", help="Run the prompt once, and trim the cache after that."
    )
    return parser


def serve_or_print(load: Callable[[argparse.Namespace], Session], arguments: argparse.Namespace) -> None:
    """Alone, it prints one line of JSON, also for an error."""
    if CONNECTION_VARIABLE in os.environ:
        return answer_calls(lambda: load(arguments))
    case = Case(model="", variant="", engine="", **{key: getattr(arguments, key) for key in _WORK})
    try:
        report = time_workload(load(arguments), case, arguments.seconds)
    except Exception as error:
        print(json.dumps({"error": str(explain(error)), "skipped": isinstance(error, Skipped)}))
        sys.exit(1)
    print(json.dumps(report, default=lambda samples: samples.model_dump()))

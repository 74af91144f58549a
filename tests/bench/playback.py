"""An engine that plays back given latencies. It is all that a new engine takes."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, ClassVar
from unittest import mock

from ovbench.bench.plan import plan_cases
from ovbench.bench.request import Request
from ovbench.bench.scheduler import time_trials
from ovbench.bench.trial import Trial
from ovbench.engines.base import Candidate, Engine, Setup
from ovbench.engines.registry import ENGINES
from ovbench.engines.workloads import Timed
from ovbench.results.rows import make_rows
from ovbench.results.schema import Subject
from ovbench.results.store import RunFolder
from ovbench.settings import Flag, Settings


class PlaybackSettings(Settings):
    pace: Annotated[float, Flag("MS", "The time of a pass.", sweep=True, needs_engine="--pace")] = 10


@dataclass
class Playing:
    latency: object
    length: int
    worker = None

    def ready(self):
        return self.length

    def prefill(self, count=1):
        return Timed([8 * self.latency()] * count)

    def next_token(self, count=1):
        return Timed([self.latency()] * count)

    def report(self):
        return {"load_ms": 1.5}


class Playback(Engine):
    name = "playback"
    settings_type = PlaybackSettings
    memory = 0
    loaded: ClassVar = []

    def latency(self, case):
        return self.settings.pace * case.batch

    def refusal(self, case, candidate):
        return "It plays no more than two sequences." if (case.batch or 0) > 2 else None

    def set_up(self, job):
        engine = self

        class Played(Setup):
            def prepare(self):
                self.findings.note("Nothing ran.")

            def memory_needed(self):
                return engine.memory

            @contextlib.contextmanager
            def open(self, phase=None):
                engine.loaded.append(job.case.variant)
                try:
                    yield Playing(lambda: engine.latency(job.case), (job.case.new_tokens or 2) - 1)
                finally:
                    engine.loaded.remove(job.case.variant)

        return Played(job)


def run(folder, variants, latency, weight_bytes=None, **keywords):
    """The rows of `step` for variants that do not exist."""
    request, engine = Request.of({"workload": "step", "seconds": 0} | keywords, times=True), Playback(None)
    engine.latency = latency
    engine.subject = lambda case, _: Subject(path="", fingerprint=case.variant, weight_bytes=weight_bytes)
    results = RunFolder(folder)
    trials = [
        Trial(planned, results, request.workspace)
        for name in variants
        for planned in plan_cases(Candidate("model", name, {}), [engine], request.workloads)
    ]
    time_trials(trials, request.schedule)
    return make_rows([trial.record for trial in trials])


@contextlib.contextmanager
def registered(latency=lambda case: 10):
    """So that `ovbench.run(..., engine="playback")` goes every step but the timing itself."""
    with (
        mock.patch.dict(ENGINES, playback=Playback),
        mock.patch.object(Playback, "latency", staticmethod(latency)),
    ):
        yield

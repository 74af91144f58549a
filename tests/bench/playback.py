"""An engine that plays back given latencies. It is all that a new engine takes."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, ClassVar
from unittest import mock

from ovbench.artifacts.artifact import Variants
from ovbench.bench.executor import Executor
from ovbench.bench.request import Request
from ovbench.bench.running import timings_of
from ovbench.engines.base import Engine, Setup
from ovbench.engines.registry import ENGINES
from ovbench.engines.sessions import Call, Timed
from ovbench.results.rows import make_rows
from ovbench.results.schema import Subject
from ovbench.results.store import RunFolder
from ovbench.system.settings import Flag, Settings, Several


class PlaybackSettings(Settings):
    pace: Annotated[
        Several[float] | None, Flag("MS,...", "The time of a pass.", sweep=True, needs_owner="--pace")
    ] = None


@dataclass
class Playing:
    latency: object
    length: int
    worker = None

    def ready(self):
        return self.length

    def run(self, call, count):
        return Timed([self.latency() * (8 if call is Call.PROMPT else 1)] * count)

    def report(self):
        return {"load_ms": 1.5}


class Playback(Engine):
    name = "playback"
    settings_type = PlaybackSettings
    memory = 0
    loaded: ClassVar = []

    def latency(self, case):
        return case.runtime.pace * case.batch

    def variations(self, asked, artifact):
        return [{"pace": pace} for pace in self.settings.pace or ()] or [{}]

    def refusal(self, case, artifact):
        return "It plays no more than two sequences." if (case.batch or 0) > 2 else None

    def set_up(self, job):
        engine = self

        class Played(Setup):
            def prepare(self):
                self.findings.note("Nothing ran.")

            def memory_needed(self):
                return engine.memory

            @contextlib.contextmanager
            def open(self):
                engine.loaded.append(job.case.variant)
                try:
                    yield Playing(lambda: engine.latency(job.case), (job.case.new_tokens or 2) - 1)
                finally:
                    engine.loaded.remove(job.case.variant)

        return Played(job)


def run(folder, variants, latency, weight_bytes=None, **keywords):
    """The rows of `step` for variants that do not exist. One of another model is named as model/variant."""

    def subject(_, case, artifact):
        return Subject(path="", fingerprint=case.variant, weight_bytes=weight_bytes)

    with registered(latency), mock.patch.object(Playback, "subject", subject):
        request = Request.of({"engine": "playback", "workload": "step", "seconds": 0} | keywords, times=True)
        artifacts = [Variants(*["model", *name.split("/")][-2:], {}) for name in variants]
        executor = Executor(RunFolder(folder), request)
        executor.joins_all = any("/" in name for name in variants)
        return [row.flat() for row in make_rows(executor.measure(timings_of(artifacts, request)))]


@contextlib.contextmanager
def registered(latency=lambda case: 10):
    """So that `ovbench.run(..., engine="playback")` goes every step but the timing itself."""
    with (
        mock.patch.dict(ENGINES, playback=Playback),
        mock.patch.object(Playback, "latency", staticmethod(latency)),
    ):
        yield

"""One token on a cache that is passed as inputs, as in the published figures."""

from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.workloads.base import Workload
from ovbench.bench.workloads.passes import PassMethod
from ovbench.bench.workloads.turns import Phase
from ovbench.engines.sessions import Call
from ovbench.results.schema import Kind

_BESIDE_OTHERS = 0.25  # Of --seconds. The time goes where it tells more.


class Step(Workload):
    name, kind, engine, is_usual = "step", Kind.STEP, "benchmark_app", True

    def method(self, timing: Timing) -> Method:
        seconds = timing.schedule.seconds
        if len(timing.workloads) > 1:
            return PassMethod(timing, [Phase("step", Call.TOKEN, seconds * _BESIDE_OTHERS, rounds=1)])
        return PassMethod(timing, [Phase("step", Call.TOKEN, seconds)])

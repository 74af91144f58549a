"""One user's prompt, and the tokens after it."""

import statistics

from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.timing.schedule import USUAL_ROUNDS
from ovbench.bench.workloads.base import Workload
from ovbench.bench.workloads.passes import PassMethod
from ovbench.bench.workloads.turns import Phase
from ovbench.engines.sessions import Call
from ovbench.results.schema import Kind

_LEAST_PROMPTS, _WISHED_PROMPTS = 2, 3
_PROMPTS_SHARE = 0.2  # The time goes where it tells most: to decoding.


class Generate(Workload):
    name, kind, is_usual = "generate", Kind.GENERATION, True

    def method(self, timing: Timing) -> Method:
        seconds = timing.schedule.seconds
        wished = _WISHED_PROMPTS if seconds else 0
        prefill = Phase("prefill", Call.PROMPT, seconds, USUAL_ROUNDS, _LEAST_PROMPTS, wished, _PROMPTS_SHARE)
        return PassMethod(timing, [Phase("decode", Call.TOKEN, seconds, typical=statistics.fmean), prefill])

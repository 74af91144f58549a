"""One user's prompt, and the tokens after it."""

import statistics
from collections.abc import Iterator
from typing import Any

from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.timing.schedule import USUAL_ROUNDS
from ovbench.bench.workloads.base import Prompting, Workload
from ovbench.bench.workloads.passes import PassMethod
from ovbench.bench.workloads.turns import Phase
from ovbench.engines.serving.plan import Demand
from ovbench.engines.sessions import Call
from ovbench.results.schema import Kind
from ovbench.text.prompts import load_prompts

_LEAST_PROMPTS, _WISHED_PROMPTS = 2, 3
_LONGEST_ANSWER = 128
_PROMPTS_SHARE = 0.2  # The time goes where it tells most: to decoding.


class Generate(Workload):
    name, kind, is_usual = "generate", Kind.GENERATION, True
    settings_type = Prompting
    settings: Prompting

    @property
    def demand(self) -> Demand | None:
        return Demand(prompts, self.settings.chat, True) if (prompts := self.settings.prompts) else None

    def require_settings(self, *, is_only: bool) -> None:
        self.settings.require_prompts(is_only=is_only)

    def works(self) -> Iterator[dict[str, Any]]:
        settings, of_prompts = self.settings, dict[str, Any]()
        if settings.prompts:
            of_prompts = {
                "prompts": load_prompts(settings.prompts).label,
                "context": None,
                "prefix_caching": False,
            }
            of_prompts |= {} if "new_tokens" in settings.model_fields_set else {"new_tokens": _LONGEST_ANSWER}
        return (lengths | of_prompts for lengths in super().works())

    def method(self, timing: Timing) -> Method:
        seconds = timing.schedule.seconds
        wished = _WISHED_PROMPTS if seconds else 0
        prefill = Phase("prefill", Call.PROMPT, seconds, USUAL_ROUNDS, _LEAST_PROMPTS, wished, _PROMPTS_SHARE)
        return PassMethod(timing, [Phase("decode", Call.TOKEN, seconds, typical=statistics.fmean), prefill])

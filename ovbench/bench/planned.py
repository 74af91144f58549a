"""A case with what runs it, and why it may not run."""

import functools
from dataclasses import dataclass
from typing import Any

from ovbench.artifacts.artifact import Artifact
from ovbench.engines.base import Engine
from ovbench.engines.serving.plan import Demand
from ovbench.models.config import require_within_limit
from ovbench.models.sizes import memory_to_run
from ovbench.results.schema import Case, Kind
from ovbench.system.console import format_bytes
from ovbench.system.errors import InputError, Skipped
from ovbench.system.machine import this_machine
from ovbench.system.topology import place, usable_topology


@dataclass(frozen=True)
class Planned:
    case: Case  # Threads that were not asked for are None, as the machine that runs it may be another.
    artifact: Artifact
    engine: Engine[Any]
    pins_threads: bool = False
    demand: Demand | None = None

    def require_within_limit(self) -> None:
        if self.case.context:
            require_within_limit(
                self.artifact.config, self.case.model, self.case.context, self.case.new_tokens
            )

    def refusal(self) -> str | None:
        """Why no machine can run it."""
        case, artifact = self.case, self.artifact
        if artifact.problem:
            return artifact.problem
        if artifact.synthetic and not case.workload:
            return "Synthetic weights cannot be scored."
        if artifact.is_hybrid and not (self.engine.runs_hybrids and case.kind is Kind.GENERATION):
            return "A hybrid hands its cache over, which takes --engine openvino and --workload generate."
        if case.kind and case.kind not in self.engine.kinds:
            return self.engine.withdrawn.get(
                case.kind, f"--engine {case.engine} has no workload {case.workload}."
            )
        if self.demand and case.kind is Kind.GENERATION and not self.engine.takes_prompts:
            return f"--engine {case.engine} generates only from random tokens. Leave out --prompts."
        try:
            self.require_within_limit()
        except InputError as error:
            return str(error)
        return self.engine.refusal(case, artifact)

    def machine_refusal(self) -> str | None:
        """Why this machine cannot, as far as that is known before anything is built."""
        case, weights, memory = self.case, self.artifact.weight_bytes, this_machine().memory_bytes
        if (case.sockets or self.pins_threads) and (misfit := _misfit(case.sockets, case.threads)):
            return misfit
        needed = memory_to_run(weights or 0, self.artifact.config, case)
        if case.device == "cpu" and needed > memory:
            return f"It needs {format_bytes(needed)} of memory, and this machine has {format_bytes(memory)}."
        return self.engine.machine_refusal(case)


@functools.cache
def _misfit(sockets: int | None, threads: int | None) -> str | None:
    try:
        place(usable_topology(), sockets, threads, this_machine().usable_cpus)
    except Skipped as reason:
        return str(reason)
    return None

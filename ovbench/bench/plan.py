"""The planner: from a request to its cases, and why some of them cannot run."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ovbench.bench.settings import Workloads
from ovbench.engines.base import Candidate, Engine
from ovbench.errors import InputError, Skipped
from ovbench.models.config import require_within_limit
from ovbench.models.sizes import memory_to_run
from ovbench.results.schema import Case
from ovbench.system.console import format_bytes
from ovbench.system.machine import this_machine
from ovbench.system.topology import place, usable_topology


@dataclass(frozen=True)
class Planned:
    case: Case  # Threads that were not asked for are None, as the machine that runs it may be another.
    candidate: Candidate
    engine: Engine
    pins_threads: bool = False

    def require_within_limit(self) -> None:
        if self.case.context:
            require_within_limit(
                self.candidate.config, self.case.model, self.case.context, self.case.new_tokens
            )

    def refusal(self) -> str | None:
        """Why no machine can run it."""
        case, candidate = self.case, self.candidate
        if candidate.problem:
            return candidate.problem
        if candidate.synthetic and not case.workload:
            return "Synthetic weights cannot be scored."
        if candidate.is_hybrid and not (self.engine.runs_hybrids and case.workload == "generate"):
            return "A hybrid hands its cache over, which takes --engine openvino and --workload generate."
        if case.workload and case.workload not in self.engine.workloads:
            return f"--engine {case.engine} has no workload {case.workload}."
        try:
            self.require_within_limit()
        except InputError as error:
            return str(error)
        return self.engine.refusal(case, candidate)

    def machine_refusal(self) -> str | None:
        """Why this machine cannot, as far as that is known before anything is built."""
        case, weights, memory = self.case, self.candidate.weight_bytes, this_machine().memory_bytes
        if (case.sockets or self.pins_threads) and (misfit := _misfit(case.sockets, case.threads)):
            return misfit
        needed = memory_to_run(weights or 0, self.candidate.config, case)
        if case.device == "cpu" and needed > memory:
            return f"It needs {format_bytes(needed)} of memory, and this machine has {format_bytes(memory)}."
        return self.engine.machine_refusal(case)


def plan_cases(candidate: Candidate, engines: Sequence[Engine], workloads: Workloads | None) -> list[Planned]:
    """Without workloads, the cases that score it. Those that differ only in idle settings are one."""
    planned: dict[Case, Planned] = {}
    pins_threads = bool(workloads and workloads.threads)
    for engine, work in itertools.product(engines, list(_works(workloads)) if workloads else [{}]):
        asked = Case(model=candidate.model, variant=candidate.name, engine=engine.name, **work)
        runners = [
            other for other in engines if asked.workload in other.workloads and other.runs == engine.runs
        ]
        for keys in engine.variations(asked, candidate) if engine in runners or not runners else ():
            case = asked.model_copy(update=keys)
            planned.setdefault(case, Planned(case, candidate, engine, pins_threads))
    return list(planned.values())


def plan_scores(candidate: Candidate, engines: Sequence[Engine], timed: Workloads | None) -> list[Planned]:
    """At each precision and quantized cache that is timed, so that speed and quality belong together."""
    scores = plan_cases(candidate, engines, None)
    if not (timed and all(engine.runs != "source" for engine in engines)):
        return scores
    arithmetics = dict.fromkeys(
        (planned.case.inference_precision, planned.case.quantized_cache)
        for planned in plan_cases(candidate, engines, timed)
    )
    return [
        replace(
            score, case=score.case.model_copy(update={"inference_precision": precision, "kv_dtype": cache})
        )
        for precision, cache in arithmetics
        for score in scores
    ]


def _works(workloads: Workloads) -> Iterator[dict[str, object]]:
    axes: dict[str, Iterable[object]] = {name: values or [None] for name, values in workloads}
    for values in itertools.product(*axes.values()):
        work = dict(zip(axes, values, strict=True))
        yield work | ({"new_tokens": None} if work["workload"] == "step" else {})


@functools.cache
def _misfit(sockets: int | None, threads: int | None) -> str | None:
    try:
        place(usable_topology(), sockets, threads, this_machine().usable_cpus)
    except Skipped as reason:
        return str(reason)
    return None

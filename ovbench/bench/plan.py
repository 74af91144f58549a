"""The planner: from a request and an artifact to its cases."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ovbench.artifacts.artifact import Artifact, Checkpoint
from ovbench.bench.planned import Planned
from ovbench.bench.request import Request
from ovbench.engines.base import Engine
from ovbench.results.schema import Case


def plan_timings(artifact: Artifact, request: Request) -> list[Planned]:
    """Cases that differ only in idle settings are one."""
    threads, sockets = request.measures.threads, request.measures.sockets
    return _once_each(
        Planned(case, artifact, engine, bool(threads), workload.demand)
        for engine, workload in request.pairs
        for work, count, spread in itertools.product(workload.works(), threads or [None], sockets or [None])
        for case in _cases(
            artifact, engine, work | {"workload": workload.name, "threads": count, "sockets": spread}
        )
    )


def plan_scores(artifact: Artifact, request: Request) -> list[Planned]:
    """At each precision and cache that is timed, so that speed and quality belong together."""
    scores = _once_each(
        Planned(case, artifact, engine) for engine in request.engines for case in _cases(artifact, engine, {})
    )
    if not request.times or isinstance(artifact, Checkpoint):
        return scores
    caches: dict[tuple[str | None, str | None], str | None] = {}  # Those of floats share one score.
    for case in (planned.engine.settled(planned.case) for planned in plan_timings(artifact, request)):
        unusual = None if case.kv_dtype in ("f16", "bf16") else case.kv_dtype
        arithmetic = (case.inference_precision, case.quantized_cache)
        caches[arithmetic] = caches.get(arithmetic) or unusual
    return _once_each(
        replace(score, case=score.case.updated(inference_precision=precision, kv_dtype=cache))
        for (precision, _), cache in caches.items()
        for score in scores
    )


def _cases(artifact: Artifact, engine: Engine[Any], work: dict[str, Any]) -> Iterator[Case]:
    asked = Case(model=artifact.model, variant=artifact.name, engine=engine.name).with_work(work)
    for keys in engine.variations(asked, artifact) if isinstance(artifact, engine.runs) else ():
        yield asked.updated(**keys)


def _once_each(cases: Iterable[Planned]) -> list[Planned]:
    return list({planned.case: planned for planned in cases}.values())

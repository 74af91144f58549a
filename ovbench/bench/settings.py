"""The settings of a measurement that belong to no engine and no workload."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, PositiveFloat

from ovbench.bench.workloads.registry import WORKLOADS
from ovbench.engines.registry import ENGINES
from ovbench.system.errors import suggest
from ovbench.system.settings import Flag, Keyword, Processors, Settings, Several


def _one_of(what: str, known: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise ValueError(f"this {what} is not known. {suggest(name, known).rstrip('.')}")
        return name

    return AfterValidator(check)


class Measures(Settings):
    workload: Annotated[
        Several[Keyword[Annotated[str, _one_of("workload", WORKLOADS)]]] | None,
        Flag("WORKLOAD,...", "step, generate, or serve (many users).  [default: step,generate]", "workloads"),
    ] = None
    engine: Annotated[
        Several[Keyword[Annotated[str, _one_of("engine", ENGINES)]]] | None,
        Flag(
            "ENGINE,...",
            "genai (as an export runs), benchmark_app, openvino (a plain loop), llama.cpp or torch (the "
            "source itself).  [default: genai, and benchmark_app for step]",
            sweep="engines",
            scores=True,
        ),
    ] = None
    threads: Annotated[
        Several[Processors] | None,
        Flag("N,...", "Threads, each pinned to a CPU.  [default: the cores of one socket]", sweep=True),
    ] = None
    sockets: Annotated[
        Several[Processors] | None, Flag("N,...", "Pin CPUs and memory to this many sockets.", sweep=True)
    ] = None
    eval: Annotated[bool, Flag("", "Also score the quality.")] = False
    baseline: Annotated[
        str | None,
        Flag("VARIANT", "Speed-ups are against this.  [default: the least compressed]", sweep=True),
    ] = None
    results: Annotated[Path, Flag("DIR", "Where results and scripts go.", scores=True)] = Path("results")
    time_limit: Annotated[
        PositiveFloat | None, Flag("SECONDS", "A case that takes longer fails.", sweep=True, scores=True)
    ] = None

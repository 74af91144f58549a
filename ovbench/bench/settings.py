"""The settings of a measurement that belong to no engine."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from ovbench.engines.registry import ENGINES
from ovbench.errors import InputError, suggest
from ovbench.settings import Flag, Keyword, Length, Processors, Sequences, Settings, Several, percent_flag

USUAL_ROUNDS = 3  # By turns also the least for --precision, as fewer can look sharp by luck.


def _known_engine(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(f"this engine is not known. {suggest(name, ENGINES).rstrip('.')}")
    return name


def _interval_width(given: object) -> float:
    if str(given).lower().startswith(("f", "bf")):
        raise InputError(
            f"--precision is the width of an interval. Did you mean --inference-precision {given}?"
        )
    return percent_flag("--precision", given)


class Measures(Settings):
    engine: Annotated[
        Several[Keyword[Annotated[str, AfterValidator(_known_engine)]]] | None,
        Flag(
            "ENGINE,...",
            "benchmark_app, openvino (a generation loop), llama.cpp or torch (the source itself).  "
            "[default: benchmark_app to time, openvino to score]",
            sweep="engines",
            scores=True,
        ),
    ] = None
    eval: Annotated[bool, Flag("", "Add perplexity.")] = False
    baseline: Annotated[
        str | None,
        Flag("VARIANT", "Speed-ups are against this.  [default: the least compressed]", sweep=True),
    ] = None
    results: Annotated[Path, Flag("DIR", "Where results and scripts go.", scores=True)] = Path("results")
    time_limit: Annotated[
        PositiveFloat | None, Flag("SECONDS", "A case that takes longer fails.", sweep=True, scores=True)
    ] = None


class Workloads(Settings):
    """Each is a key of the case, and all their combinations run."""

    workload: Annotated[
        Several[Keyword[Literal["step", "generate", "serve"]]],
        Flag("WORKLOAD,...", "step, generate, or serve (many users).", "workloads"),
    ] = ("step", "generate")
    batch: Annotated[Several[Sequences], Flag("N,...", "Sequences at once.", "batch_sizes")] = (1,)
    context: Annotated[Several[Length], Flag("N,...", "Tokens in the prompt or cache.", "input_lengths")] = (
        512,
    )
    new_tokens: Annotated[Several[Length], Flag("N,...", "Tokens to generate.", "output_lengths")] = (32,)
    threads: Annotated[
        Several[Processors] | None,
        Flag("N,...", "Pinned to as many CPUs.  [default: the cores of one socket]", sweep=True),
    ] = None
    sockets: Annotated[
        Several[Processors] | None, Flag("N,...", "Pin CPUs and memory to this many sockets.", sweep=True)
    ] = None


class Schedule(Settings):
    schedule: Annotated[
        Keyword[Literal["turns", "rounds"]],
        Flag("NAME", "turns (loaded cases alternate pass by pass) or rounds (one at a time).", sweep=True),
    ] = "turns"
    rounds: Annotated[
        Annotated[int, Field(ge=1, le=10_000)] | None,
        Flag(
            "N",
            "How often each case is loaded afresh.  [default: 3, or by turns as needed]",
            sweep=True,
        ),
    ] = None
    seconds: Annotated[
        int, Field(ge=0, le=86_400), Flag("N", "Least timed seconds of a case in each round.", sweep=True)
    ] = 2
    precision: Annotated[
        Annotated[float, BeforeValidator(_interval_width), Field(gt=0, lt=1)] | None,
        Flag("PERCENT", "Add rounds until the 95% intervals are this tight."),
    ] = None
    time_budget: Annotated[
        PositiveFloat, Flag("SECONDS", "No round is begun past this, unless --rounds asks for it.")
    ] = 600

    @property
    def precision_flag(self) -> str:
        return f"--precision {100 * (self.precision or 0):g}%"

    def ran_out(self, next_round: str) -> str:
        goal = self.precision_flag if self.precision else next_round
        return f"The time ran out before {goal}. Raise --time-budget."

    def missing(self, done: int, planned: int) -> str:
        """Why a case with so many rounds is not finished."""
        if done < planned:
            return f"{done} of {planned} rounds are in"
        why = f"{self.precision_flag} is not reached" if self.precision else "not all that was timed with it"
        return f"{done} rounds are in, but {why}"

"""The settings of how long cases are timed, and in what order."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from ovbench.system.errors import InputError
from ovbench.system.settings import Flag, Keyword, Settings, percent_flag

USUAL_ROUNDS = 3  # By turns also the least for --precision, as fewer can look sharp by luck.


def _interval_width(given: object) -> float:
    if str(given).lower().startswith(("f", "bf")):
        raise InputError(
            f"--precision is the width of an interval. Did you mean --inference-precision {given}?"
        )
    return percent_flag("--precision", given)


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
        PositiveFloat, Flag("SECONDS", "Start no round of timing after this, unless --rounds asks for it.")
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

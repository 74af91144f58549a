"""The commands of a case, which ovbench runs and its script repeats."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.artifacts.llama.gguf_file import GgufFile
from ovbench.artifacts.variant import Variant
from ovbench.results.schema import Case, Kind
from ovbench.system.files import relative_path


@dataclass(frozen=True)
class Joined:
    """One comma-separated argument, which the script lists an entry to a line."""

    variable: str
    entries: Sequence[str]


Argument = str | Joined | Path  # A Path is written relative to the folder that the command runs in.


@dataclass(frozen=True)
class Figure:
    """A line of a script's summary: the median of the numbers that `filter` takes from a command's output."""

    key: str  # A phase, for its latency, or else the key of a row.
    filter: str

    @classmethod
    def in_json(cls, key: str) -> "Figure":
        numbers = "grep -Eo ' [[]?[0-9][0-9.e-]*' | tr -d ' ['"
        return cls(
            key,
            f"""grep -Eo '"{key}": ([{{]"latencies_ms": [[][^]]*|[0-9.]+)' | {numbers}""",
        )


@dataclass(frozen=True)
class Command:
    comment: str
    flags: Sequence[Sequence[Argument]]  # Each flag with its values.
    figures: Sequence[Figure] = ()
    prints_json: bool = False  # Its summary then goes to stderr, so that the output can be parsed.

    @property
    def lists(self) -> list[Joined]:
        return [argument for flag in self.flags for argument in flag if isinstance(argument, Joined)]

    def arguments(self, cwd: Path) -> list[str]:
        return [as_text(argument, cwd) for flag in self.flags for argument in flag]


@dataclass(frozen=True)
class Program:
    name: str
    variable: str  # The environment variable that overrides it.
    path: Path | None  # What ovbench itself ran.
    remedy: str


@dataclass(frozen=True)
class Script:
    program: Program
    commands: Sequence[Command]
    variants: Sequence[Variant] = ()  # It stops when one of these has changed.
    gguf: GgufFile | None = None
    otherwise: "Script | None" = None  # What it runs, and says so, where the program is not found.


PYTHON = Program("python3", "PYTHON", Path(sys.executable), "Install Python and ovbench.")
Values = Mapping[str, Argument | int | None]  # True is a flag alone; False and None leave it out.
_FIGURES = {
    Kind.STEP: ("step",),
    Kind.GENERATION: ("prefill", "decode"),
    Kind.LOAD: ("tokens_per_s", "ttft_ms", "tpot_ms"),
}


def engine_command(engine: str, case: Case, seconds: int, values: Values) -> Command:
    """Of the program in that engine's `loop.py`."""
    assert case.kind
    work: Values = {
        "--workload": case.kind.value,
        "--batch": case.batch,
        "--context": case.context,
        "--new-tokens": case.new_tokens,
        "--seconds": None if case.kind is Kind.LOAD else seconds,
    }
    flags: list[list[Argument]] = [
        [flag] if value is True else [flag, str(value) if isinstance(value, int) else value]
        for flag, value in {**work, **values}.items()
        if value is not None and value is not False
    ]
    figures = list(map(Figure.in_json, _FIGURES[case.kind]))
    return Command("Prints its figures as JSON.", [["-m", "ovbench.engines", engine], *flags], figures, True)


def as_text(argument: Argument, cwd: Path) -> str:
    if isinstance(argument, Path):
        return f"{relative_path(argument.parent, cwd)}/{argument.name}"
    return ",".join(argument.entries) if isinstance(argument, Joined) else argument

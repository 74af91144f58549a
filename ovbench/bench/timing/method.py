"""What a workload tells the scheduler: who is loaded next, which slices they run, and when to stop."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.bench.timing.budget import Budget
from ovbench.bench.timing.loaded import Loaded, Slice
from ovbench.bench.timing.schedule import Schedule
from ovbench.bench.timing.trial import Group, Trial, alive


@dataclass
class Timing:
    """The cases that do the same work, on whichever engine."""

    all_groups: Sequence[Group]
    schedule: Schedule
    workloads: Collection[str]  # All that the command times.
    by_turns: bool = True
    allotted: float = 0  # Its part of --time-budget. `budget` also has what earlier work left.
    budget: Budget = Budget(0)  # noqa: RUF009

    @property
    def groups(self) -> list[Group]:
        return alive(self.all_groups)

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group]


class Method(ABC):
    def __init__(self, timing: Timing) -> None:
        self.timing = timing

    @abstractmethod
    def expected_seconds(self) -> float:
        """Before anything is loaded. It is good to a factor of two or so."""

    @abstractmethod
    def rounds(self) -> Iterator[Sequence[Group]]:
        """The cases of each round, which are loaded afresh. It ends by the workload's stop rule."""

    @abstractmethod
    def cycles(self, company: Sequence[Loaded]) -> Iterator[dict[Loaded, Slice]]:
        """For the cases that are loaded together. Those of one cycle are pairs."""

    @abstractmethod
    def samples(self, loaded: Loaded) -> dict[str, Any] | None:
        """The keys of its Round that hold its turns so far. None while those make no round."""

    @abstractmethod
    def progress(self, company: Sequence[Loaded]) -> str: ...

    def forget_turns(self) -> None:
        """Memory has turned out too small for turns, so this round begins again, one case at a time."""

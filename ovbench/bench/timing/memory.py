"""Which cases are loaded together. Memory decides."""

from collections.abc import Collection, Iterable, Sequence

from ovbench.bench.timing.trial import Trial
from ovbench.system.machine import available_memory

_USABLE_SHARE = 0.8
_RESERVE_SHARE = 0.1


class Crowded(Exception):
    """A case turned out not to fit beside those that are loaded."""


class MemoryBudget:
    """What a case was seen to take is remembered from round to round."""

    def __init__(self) -> None:
        self._excess: dict[Trial, int] = {}  # Over its estimate.
        self.look()

    def look(self) -> None:
        """While nothing is loaded."""
        available = available_memory()
        self.size, self._reserve = int(_USABLE_SHARE * available), _RESERVE_SHARE * available

    def need(self, trials: Iterable[Trial]) -> int:
        return sum(trial.setup.memory_needed() + self._excess.get(trial, 0) for trial in trials)

    def fits(self, trials: Collection[Trial]) -> bool:
        return len(trials) < 2 or self.need(trials) <= self.size

    def has_seen(self, trial: Trial) -> bool:
        return trial in self._excess

    def saw(self, trial: Trial, taken: int) -> None:
        self._excess[trial] = max(taken - trial.setup.memory_needed(), self._excess.get(trial, 0))

    def saw_no_room_for(self, trial: Trial, beside: Collection[Trial]) -> None:
        self.saw(trial, self.size - self.need(beside) + 1)

    def require_reserve(self, _waited: float) -> None:
        if available_memory() < self._reserve:
            raise Crowded

    def holds_pairs(self, compared: Sequence[Trial]) -> bool:
        return all(self.fits([compared[0], other]) for other in compared[1:])

    def next_company(self, groups: Sequence[Sequence[Trial]], waiting: Collection[Trial]) -> list[Trial]:
        """Whole groups while they fit, or else one's baseline, which is its first, and some others."""
        company: list[Trial] = []
        for baseline, *others in groups:
            due = [baseline, *(trial for trial in others if trial in waiting)]
            if len(due) == 1 and baseline not in waiting:
                continue
            if self.fits([*company, *due]):
                company += due
            elif not company:
                for trial in due:
                    company += [trial] * self.fits([*company, trial])
                break
        return company

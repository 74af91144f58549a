"""What the scheduler needs of an engine."""

from typing import Protocol

from ovbench.errors import OvbenchError, Skipped
from ovbench.results.schema import Round
from ovbench.results.store import Record


class ProgramFailed(OvbenchError):
    def __init__(self, reason: str, log: str) -> None:
        super().__init__(reason)
        self.log = log


class Runner(Protocol):
    record: Record

    def prepare(self) -> None:
        """Everything untimed: write inputs and the script, and record what will run."""

    def measure(self) -> Round:
        """One round, in fresh processes."""


class SkippedRunner:
    """For a case that is known beforehand not to run."""

    def __init__(self, record: Record, reason: str) -> None:
        self.record = record
        self._reason = reason

    def prepare(self) -> None:
        raise Skipped(self._reason)

    def measure(self) -> Round:
        raise Skipped(self._reason)

"""The time that some cases may take."""

import time

_ROUNDS_VARY = 1.25  # A round can take this much longer than the last.


class Budget:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._started = seconds, time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return self._seconds - self.spent

    def allows(self, round_seconds: float) -> bool:
        return _ROUNDS_VARY * round_seconds <= self.seconds_left

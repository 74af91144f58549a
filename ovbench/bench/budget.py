"""The time that a command may spend on its cases."""

import time

_ROUNDS_VARY = 1.25  # A round can take this much longer than the last.


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def allows(self, round_seconds: float) -> bool:
        return _ROUNDS_VARY * round_seconds <= self.seconds_left

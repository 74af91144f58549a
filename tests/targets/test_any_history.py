"""Random edits, builds, runs and kills. Afterwards every `ok` row is about the weights that were timed."""

import hashlib
import os
import random
import signal
from pathlib import Path

import pytest

import ovbench
from ovbench import InputError, OvbenchError
from ovbench.system.checksums import checksum
from ovbench.system.child import call_in_child
from tests import tiny
from tests.bench import playback

WEIGHTS = Path("models/toy/mine/openvino_model.bin")
BITS = {"int8": 8, "fp16": 16}
RUN = {
    "recipe": "mine.yaml",
    "engine": "playback",
    "workload": "step",
    "context": 8,
    "rounds": 2,
    "seconds": 0,
}


def latency_of_weights(_=None):
    """So that a row's latency tells which bytes were there when it was timed."""
    return 1 + int.from_bytes(hashlib.sha256(WEIGHTS.read_bytes()).digest()[:4])


def run_and_die(turns):
    left = iter(range(turns))

    def latency(_):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return latency_of_weights()

    with playback.registered(latency):
        ovbench.run("toy", **RUN)


class History:
    def __init__(self, seeded):
        self.seeded, self.asked, self.built, self.is_damaged = seeded, ("int8", 1), ("int8", 1), False
        self.builds = {}  # The latency and bits of each checksum.
        self.finished, self.kills, self.is_unfinished = 0, 0, False
        self._note_build()

    @property
    def matches(self):
        return self.asked == self.built and not self.is_damaged

    def edit_recipe(self):
        scheme = next(other for other in BITS if other != self.asked[0])
        tiny.edit("mine.yaml", self.asked[0], scheme)
        self.asked = (scheme, self.asked[1])

    def edit_card(self):
        layers = 3 - self.asked[1]
        tiny.edit("models/toy/model.yaml", f"layers: {self.asked[1]}", f"layers: {layers}")
        self.asked = (self.asked[0], layers)

    def damage(self):
        tiny.flip_a_bit(WEIGHTS)
        self.is_damaged = not self.is_damaged

    def build(self):
        self._attempt(lambda: ovbench.compress("toy", "mine.yaml"))

    def run(self):
        with playback.registered(latency_of_weights):
            self._attempt(lambda: ovbench.run("toy", **RUN))
        self.finished += self.matches
        self.is_unfinished &= not self.matches  # It goes on with the run that was killed.

    def run_with_force(self):
        with playback.registered(latency_of_weights):
            (row,) = ovbench.run("toy", force=True, **RUN)
        self.built, self.is_damaged, self.finished = self.asked, False, self.finished + 1
        self._note_build()
        assert (row["checksum"], row["weight_bytes"]) == (checksum(WEIGHTS), WEIGHTS.stat().st_size)

    def run_while_rebuilding(self):
        def latency(_):
            with pytest.raises(InputError, match="in use"):
                ovbench.compress("toy", "bf16", name="mine", force=True)
            return latency_of_weights()

        self.run_with_force()
        with playback.registered(latency):
            ovbench.run("toy", **RUN)
        self.finished, self.is_unfinished = self.finished + 1, False

    def kill(self):
        with pytest.raises(OvbenchError, match="was killed" if self.matches else "--force"):
            call_in_child(run_and_die, self.seeded.randrange(10))
        self.is_unfinished |= self.matches
        self.kills += self.matches

    def check(self):
        rows = [row for row in ovbench.load_results() if row["engine"] == "playback"]
        finished = [row for row in rows if row["status"] == "ok"]
        assert len(finished) == self.finished
        assert [row["cause"] for row in rows if row not in finished] == ["interrupted"] * self.is_unfinished
        for row in finished:
            assert (row["latency_ms"], round(row["weight_bits"]), row["rounds"]) == (
                *self.builds[row["checksum"]],
                2,
            )

    def _attempt(self, work):
        if self.matches:
            return work()
        with pytest.raises(InputError, match="--force"):
            work()

    def _note_build(self):
        self.builds[checksum(WEIGHTS)] = (latency_of_weights(), BITS[self.built[0]])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_every_ok_row_is_about_the_weights_that_were_timed(toy, seed):
    seeded = random.Random(seed)
    history = History(seeded)
    changes = [history.edit_recipe, history.edit_card, history.damage]
    steps = [
        *changes,
        *[history.run, history.kill, history.build] * 4,
        *[history.run_with_force] * 2,
        history.run_while_rebuilding,
    ]
    for step in seeded.sample(steps, len(steps)):
        step()
        history.check()
    assert history.finished > 3 and history.kills > 0

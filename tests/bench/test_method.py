"""Rounds, with an engine that plays back given latencies; and the meters."""

import itertools
import random
from types import SimpleNamespace

import pytest

from ovbench import InputError
from ovbench.engines.looping import Loop
from ovbench.engines.sessions import Call
from ovbench.results.disturbances import disturbances
from ovbench.results.schema import Conditions
from ovbench.system import energy
from tests.bench import playback
from tests.results.factory import MACHINE, rows_of, timed


def play(tmp_path, noise, **options):
    seeded, calls = random.Random(0), []

    def latency(case):
        calls.append(case.variant)
        return {"fp32": 20, "w8a8": 10}[case.variant] * seeded.lognormvariate(0, noise)

    return playback.run(tmp_path, ("fp32", "w8a8"), latency, schedule="rounds", **options)[1], calls


def test_every_round_runs_every_variant_in_changing_order(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(playback.Playing, "ready", lambda _: calls.extend(playback.Playback.loaded) or 1)
    play(tmp_path, 0.01, rounds=40)
    assert len(calls) == 80
    assert set(zip(calls[::2], calls[1::2], strict=True)) == {("fp32", "w8a8"), ("w8a8", "fp32")}


def test_precision_adds_rounds_until_the_interval_is_tight(tmp_path):
    row, _ = play(tmp_path, 0.05, precision="2%")
    assert 10 < row["rounds"] < 200
    assert row["speedup_high"] / row["speedup"] <= 1.02
    assert row["speedup"] == pytest.approx(2, rel=0.04)


def test_a_spent_budget_is_named(tmp_path):
    row, _ = play(tmp_path, 0.05, precision=2, time_budget=1e-9)
    assert (row["rounds"], row["status"]) == (3, "ok")
    assert "ran out before --precision 2%" in row["notes"]
    with pytest.raises(InputError, match="--inference-precision f16"):
        play(tmp_path, 0, precision="f16")


def test_equal_variants_get_a_false_verdict_once_in_twenty_despite_drift():
    seeded, verdicts = random.Random(0), 0
    for _ in range(400):
        drift = [seeded.uniform(1, 2) for _ in range(3)]
        pair = [timed(name, [pace * seeded.lognormvariate(0, 0.05) for pace in drift]) for name in ("a", "b")]
        row = rows_of(pair)[1]
        verdicts += not row["speedup_low"] <= 1 <= row["speedup_high"]
    assert 8 <= verdicts <= 32


def test_each_disturbance_is_named_with_a_remedy():
    assert disturbances(timed("a", [10, 11, 10], threads=2).result) == []
    result = timed("a", [10, 11, 15], threads=2, machine=MACHINE.model_copy(update={"cpu_quota": 1.5})).result
    result.rounds[1].conditions = Conditions(other_load=0.5, steal=0.1)
    expected = ("Stop them", "dedicated cores", "--threads 1", "--precision")
    assert all(remedy in found for remedy, found in zip(expected, disturbances(result), strict=True))


def test_rapl_counts_packages_once_and_across_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBENCH_POWERCAP", str(tmp_path))
    assert energy.cpu_meter() is None
    for zone, name in (("0", "package-0"), ("0:0", "core"), ("1", "psys")):
        (tmp_path / f"intel-rapl:{zone}").mkdir()
        for file, text in (("name", name), ("max_energy_range_uj", "10000000"), ("energy_uj", "9000000")):
            (tmp_path / f"intel-rapl:{zone}" / file).write_text(text)

    def work():
        for counter in tmp_path.glob("*/energy_uj"):
            counter.write_text("5000000")

    generator = SimpleNamespace(reset=int, prefill=str, decode=int, rewinder=lambda: int, generated=list)
    loop = Loop(generator, str, 2, dict, energy.cpu_meter(), clock=lambda work: work() or 100.0)
    generator.decode = work
    timed = loop.run(Call.TOKEN, 2)
    assert timed.samples(3, max).joules_per_token == pytest.approx(1.0)


def test_a_trace_counts_only_the_timed_span_before_the_mark(monkeypatch):
    readings, times = iter([0, 100, 110, 120]), itertools.count()
    monkeypatch.setattr(energy.time, "monotonic", lambda: next(times))
    trace = energy.Trace(energy.Meter(lambda: next(readings), 0.1), b"end")
    for output in (b"", b"compiling", b"", b"the end", b"exiting"):
        trace.sample(output)
    assert trace.joules_of_last(1.5) == 15

"""Taking turns, with an engine that plays back given latencies."""

import itertools
import json
import math
import random
from pathlib import Path
from unittest import mock

import pytest

import ovbench
from ovbench.bench.timing import memory
from tests import tiny
from tests.bench import playback
from tests.bench.playback import Playback
from tests.results.factory import rendered

PACES = {"a": 40, "b": 20, "c": 10, "d": 16}


def play(tmp_path, variants="ab", noise=0.0, **options):
    """The rows, and for each turn who ran and who was loaded."""
    seeded, turns = random.Random(0), []

    def latency(case):
        turns.append((case.variant, "".join(sorted(Playback.loaded))))
        drift = 2 + math.sin(len(turns) / 100)
        return PACES[case.variant] * drift * seeded.lognormvariate(0, noise)

    return playback.run(tmp_path, variants, latency, **options), turns


def test_loaded_cases_alternate_in_changing_order_and_the_drift_cancels(tmp_path):
    rows, turns = play(tmp_path, seconds=2)
    assert {loaded for _, loaded in turns} == {"ab"}
    order = [variant for variant, _ in turns]
    assert set(zip(order[::2], order[1::2], strict=True)) == {("a", "b"), ("b", "a")}
    assert (rows[1]["schedule"], rows[1]["rounds"], rows[1]["verdict"]) == ("turns", 2, "faster")
    assert 1.95 < rows[1]["speedup_low"] < 2 < rows[1]["speedup_high"] < 2.05
    assert not Playback.loaded


def test_progress_tells_apart_the_variants_of_two_models(tmp_path, capfd):
    play(tmp_path, ["a", "b", "small/b"], seconds=2)
    progress = capfd.readouterr().err
    assert "round 1: b 2.00x" in progress and ", small/b 2.00x" in progress


def test_decoding_gets_the_time_and_whole_generations(tmp_path, capfd):
    rows, _ = play(tmp_path, workload="step,generate", seconds=2, new_tokens=12)
    assert {row["phase"]: row["rounds"] for row in rows} == {"step": 1, "prefill": 2, "decode": 2}
    result = json.loads(Path(rows[1]["result"]).read_text())
    assert all(measured["phases"]["decode"]["passes"] % 11 == 0 for measured in result["rounds"])
    progress = capfd.readouterr().err
    assert (
        progress.index("by turns, in roughly")
        < progress.index("Step, round 1: b 2.0")
        < progress.index("Decode, round 1: b 2.0")
    )


def test_the_count_of_prompts_does_not_follow_the_length_of_a_generation(tmp_path):
    rows, _ = play(tmp_path, workload="generate", seconds=0, new_tokens=32, time_budget=1e-9)
    (only,) = json.loads(Path(rows[0]["result"]).read_text())["rounds"]
    assert {phase: samples["passes"] for phase, samples in only["phases"].items()} == {
        "prefill": 2,
        "decode": 31,
    }


def test_a_spent_budget_ends_only_the_rounds_that_were_not_asked_for(tmp_path):
    (_, row), _ = play(tmp_path, time_budget=1e-9)
    assert (row["rounds"], row["status"], "ran out before round 2" in row["notes"]) == (1, "ok", True)
    (_, row), _ = play(tmp_path, time_budget=1e-9, rounds=2, precision="0.1%")
    assert (row["rounds"], "ran out before --precision 0.1%" in row["notes"]) == (2, True)


def test_precision_adds_rounds_until_the_interval_is_tight(tmp_path):
    (_, row), _ = play(tmp_path, noise=0.1, precision="2%")
    assert 10 < row["rounds"] < 100
    assert row["speedup_high"] / row["speedup"] <= 1.02


def test_only_a_close_call_gets_more_rounds(tmp_path):
    def last_row(slower, noise, **options):
        seeded = random.Random(0)

        def latency(case):
            return 20 * slower ** (case.variant == "b") * seeded.lognormvariate(0, noise)

        return playback.run(tmp_path, "ab", latency, seconds=2, **options)[1]

    close = last_row(1.03, 0.15)
    assert (3 < close["rounds"] <= 8, close["verdict"], close["notes"]) == (True, "slower", "Nothing ran.")
    assert [last_row(*case)["rounds"] for case in ((1.03, 0), (1.5, 0.4), (1, 0.6))] == [3, 3, 8]
    assert last_row(1, 0.6, rounds=3)["rounds"] == 3


def test_a_large_gain_that_two_prompts_cannot_resolve_gets_another_round(tmp_path):
    def prefill(noise):
        factors = itertools.cycle([1 + noise, 1 - noise])

        def latency(case):
            return 3000 if case.variant == "a" else 1000 * next(factors)

        with mock.patch("ovbench.bench.workloads.generate._PROMPTS_SHARE", 0):
            return playback.run(tmp_path, "ab", latency, workload="generate", seconds=2)[-2]

    assert [(row["rounds"], row["verdict"]) for row in map(prefill, (0, 0.2))] == [
        (1, "faster"),
        (2, "faster"),
    ]


def test_what_is_not_resolved_says_how_long_that_would_take(tmp_path):
    seeded = random.Random(0)
    rows = playback.run(tmp_path, "ab", lambda _: 20 * seeded.lognormvariate(0, 0.3))
    result = json.loads(Path(rows[1]["result"]).read_text())
    spent = sum(measured["phases"]["step"]["spent_s"] for measured in result["rounds"])
    assert (rows[1]["verdict"], rows[1]["seconds_to_resolve"] > spent) == ("not resolved", True)
    assert "not resolved (needs " in rendered("table", rows)
    for seconds, advice in ((40, "about 80 s of --time-budget."), (2000, "too small to find within an hour")):
        rows[1]["seconds_to_resolve"] = seconds
        assert advice in " ".join(rendered("table", rows).split())
    rows = playback.run(tmp_path, "ab", lambda _: 20)
    assert (rows[1]["rounds"], "the same within 2%" in rendered("table", rows)) == (3, True)


@pytest.mark.parametrize(("weight_bytes", "warms"), [(10**6, True), (10**11, False)])
def test_a_model_that_fits_the_cache_is_not_timed_cold(tmp_path, monkeypatch, weight_bytes, warms):
    def cold_at_first(self, call, count):
        asked.append(count)
        return playback.Timed([3.0, *[1.0] * (count - 1)])

    asked = []
    monkeypatch.setattr(playback.Playing, "run", cold_at_first)
    row, _ = playback.run(tmp_path, "ab", None, weight_bytes=weight_bytes)
    assert (row["p99_ms"] == 1) == warms


@pytest.mark.parametrize(
    ("room_for", "companies"), [(4, {"abcd"}), (3, {"abc", "ad"}), (2, {"ab", "ac", "ad"})]
)
def test_the_baseline_comes_with_as_many_others_as_memory_allows(tmp_path, monkeypatch, room_for, companies):
    monkeypatch.setattr(memory, "available_memory", lambda: 1300 * room_for)
    monkeypatch.setattr(Playback, "memory", 1000)
    rows, turns = play(tmp_path, "abcd", rounds=3)
    assert {loaded for _, loaded in turns} == companies
    assert [row["speedup"] for row in rows] == pytest.approx([1, 2, 4, 2.5], rel=0.01)
    assert {(row["paired"], row["schedule"]) for row in rows} == {(True, "turns")}
    assert [row["rounds"] for row in rows] == [3 * len(companies), 3, 3, 3]
    against_b = ovbench.load_results(tmp_path, baseline="b")
    assert against_b[3]["paired"] == (room_for == 4)


def test_where_two_do_not_fit_it_is_rounds_and_the_row_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 2000)
    monkeypatch.setattr(Playback, "memory", 1000)
    rows, turns = play(tmp_path, workload="generate")
    assert {loaded for _, loaded in turns} == {"a", "b"}
    assert all(row["schedule"] == "rounds" and "do not fit" in row["notes"] for row in rows)
    (_, row), _ = play(tmp_path, time_budget=1e-9)
    assert (row["rounds"], row["status"], "ran out before round 2" in row["notes"]) == (1, "ok", True)


@pytest.mark.parametrize(("most", "schedule"), [(2, "turns"), (1, "rounds")])
def test_a_case_that_takes_more_than_was_thought_is_unloaded_in_time(tmp_path, monkeypatch, most, schedule):
    def ready(self):
        if len(Playback.loaded) > most:
            raise memory.Crowded
        return 1

    monkeypatch.setattr(playback.Playing, "ready", ready)
    monkeypatch.setattr(memory, "available_memory", lambda: 10_000)
    monkeypatch.setattr(Playback, "memory", 1000)
    rows, turns = play(tmp_path, "abc", rounds=3)
    assert max(len(loaded) for _, loaded in turns) == most
    assert {(row["status"], row["schedule"], row["rounds"]) for row in rows[1:]} == {("ok", schedule, 3)}


def test_a_failure_costs_one_row(tmp_path):
    calls = itertools.count()
    rows = playback.run(
        tmp_path, "abc", lambda case: PACES[case.variant] / (case.variant != "b" or next(calls) < 7)
    )
    assert [(row["status"], row["rounds"]) for row in rows] == [("ok", 2), ("failed", None), ("ok", 2)]


@pytest.mark.parametrize(("schedule", "passes"), [("turns", 17), ("rounds", 10)])
def test_ctrl_c_keeps_what_was_measured(toy, schedule, passes, monkeypatch):
    # Warnings of the real machine's load would take the places of the notes.
    monkeypatch.setattr("ovbench.results.disturbances._BUSY", math.inf)
    monkeypatch.setattr("ovbench.results.disturbances._STEAL", math.inf)

    def latency(case):
        if next(calls) == passes:
            raise KeyboardInterrupt
        return {"fp32": 40, "w8a8": 20}[case.variant]

    calls, flags = itertools.count(), ("--workload", "step", "--seconds", 0, "--schedule", schedule)
    with playback.registered(latency):
        done = tiny.cli(
            "run", "toy", "--recipe", "fp32,w8a8", "--engine", "playback", *flags, cwd=toy, expect=130
        )
    assert "2.00x" in done.stdout and "cut short" in done.stdout
    rows = [row for row in ovbench.load_results() if row["engine"] == "playback"]
    assert [(row["status"], row["cut_short"]) for row in rows] == [("ok", True)] * 2

"""No step is done twice, and a command goes on after a kill."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

import ovbench
from ovbench.bench.scoring.scoring import Evaluation
from ovbench.engines.openvino.engine import OpenVino
from tests import tiny
from tests.bench import playback
from tests.bench.playback import Playback

SCORING = {"data": "scoring.txt", "window": 16, "windows": 2, "reference": False}
TIMING = {"engine": "playback", "context": 8, "new_tokens": 3, "seconds": 0}


@pytest.fixture
def work(copy, monkeypatch):
    """Returns what was scored and timed since it was last asked. Only the timing is played back."""
    scored, timed, fill = [], [], Evaluation.fill
    monkeypatch.chdir(copy.root)
    monkeypatch.setattr(
        Evaluation, "fill", lambda *given: scored.append(given[1].case.short_name) or fill(*given)
    )
    monkeypatch.setattr(Playback, "scored", OpenVino(OpenVino.settings_type()).scored)
    monkeypatch.setattr(Playback, "variations", lambda *_: [{"inference_precision": "f32"}])

    def since():
        found = (list(scored), sorted(set(timed)))
        scored.clear(), timed.clear()
        return found

    with playback.registered(lambda case: timed.append(case.variant) or 10 + len(case.variant)):
        yield since


def test_a_score_is_taken_again_only_when_an_input_has_changed(work, monkeypatch):
    def scored_anew(**changes):
        rows.append(*ovbench.evaluate("models/tiny/w8a8", **SCORING | changes))
        return bool(work()[0])

    rows = []
    assert [scored_anew(), scored_anew()] == [True, False]
    assert rows[0] == rows[1] == ovbench.load_results()[0] and len(ovbench.load_results()) == 1
    assert not scored_anew(max_perplexity_increase="3%") and "It was scored on" in rows[-1]["notes"]
    assert all(scored_anew(**change) for change in ({"windows": 3}, {"kernel": "packed"}, {"force": True}))
    tiny.edit("scoring.txt", Path("scoring.txt").read_text()[:9], "kato kato")
    assert scored_anew() and rows[-1]["perplexity"] != rows[0]["perplexity"]
    tiny.edit("models/tiny/w8a8/generation_config.json", "{", '{"top_k": 3,')
    assert scored_anew()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert [scored_anew(), scored_anew()] == [True, False]


def test_run_times_anew_and_shares_its_scores_with_a_sweep(work):
    first, second = (ovbench.run("models/tiny/fp32", eval=True, **SCORING, **TIMING) for _ in range(2))
    assert work() == (["fp32"], ["fp32"]) and first[0]["run"] != second[0]["run"]
    shutil.rmtree(Path("results", first[0]["run"]))
    assert {row["perplexity"] for row in ovbench.load_results()} == {first[0]["perplexity"]} != {None}
    (alone,) = ovbench.evaluate("models/tiny/fp32", **SCORING | {"reference": True})
    work()
    Path("s.yaml").write_text(
        "models: models/tiny\nrecipes: fp32\ntiming: false\n"
        "evaluations: [{data: scoring.txt, window: 16, windows: 2}]"
    )
    (swept,) = ovbench.sweep("s.yaml")
    assert work() == ([], []) and swept["perplexity"] == alone["perplexity"] and "sweep-s" in swept["result"]
    assert ovbench.sweep("s.yaml", dry_run=True)[0]["status"] == "ok"


def test_a_second_decision_measures_only_what_a_new_candidate_needs(work):
    def decide(recipes, budget="50%"):
        return ovbench.recommend(
            "models/tiny", recipe=recipes, max_perplexity_increase=budget, draft="off", **SCORING, **TIMING
        )

    first = decide("fp32,w8a8")
    assert work() == (["fp32", "w8a8"], ["fp32", "w8a8"])
    stored = ovbench.load_results()
    assert decide("fp32,w8a8").rows == first.rows and work() == ([], []) and ovbench.load_results() == stored
    assert [row["variant"] for row in decide("fp32,w8a8", "40%").rows] == ["fp32", "w8a8"] and work() == (
        [],
        [],
    )
    rows = decide("fp32,w8a8,w8a8-sparse70").rows
    assert work() == (["w8a8-sparse70"], ["fp32", "w8a8", "w8a8-sparse70"])
    assert all(row["paired"] and row["perplexity"] for row in rows)


def test_a_killed_run_goes_on_in_its_folder_with_what_it_had_not_finished(work):
    def run():
        return ovbench.run("models/tiny", recipe="fp32,w8a8", workload="step", **TIMING | {"context": "8,16"})

    def latency(case):
        contexts.append(case.context)
        if os.getpid() != parent and len(set(contexts)) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return 10 + next(counter) % 3

    contexts, counter, parent = [], itertools.count(), os.getpid()
    with playback.registered(latency):
        if not (child := os.fork()):
            run()
        os.waitpid(child, 0)
        left = ovbench.load_results()
        done = [row for row in left if row["status"] == "ok"]
        assert (len(left), len(done)) == (4, 2)
        rows = run()
        assert set(contexts) == {8, 16} - {done[0]["context"]} and all(row in rows for row in done)
        assert [row["status"] for row in ovbench.load_results()] == ["ok"] * 4
        assert [path.name for path in Path("results").iterdir()] == [rows[0]["run"]]
        assert run()[0]["run"] != rows[0]["run"]


def test_a_sweep_times_a_new_candidate_together_with_the_finished_ones_and_keeps_their_old_rows(work):
    Path("s.yaml").write_text(
        "models: models/tiny\nrecipes: fp32\nengines: playback\ninput_lengths: 8\nseconds: 0"
    )
    first = ovbench.sweep("s.yaml")
    tiny.edit("s.yaml", "input_lengths: 8", "input_lengths: 8, 16")
    assert ovbench.sweep("s.yaml")[:2] == first
    work()
    tiny.edit("s.yaml", "recipes: fp32", "recipes: fp32, w8a8")
    assert {row["status"] for row in ovbench.sweep("s.yaml", dry_run=True)} == {"planned"}
    rows = ovbench.sweep("s.yaml")
    assert work() == ([], ["fp32", "w8a8"]) and [row["paired"] for row in rows] == [True] * 8
    assert ovbench.sweep("s.yaml") == rows and work() == ([], []) and Path(first[0]["result"]).exists()

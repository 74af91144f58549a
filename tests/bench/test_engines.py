"""What every engine owes, and that a new one needs nothing but its class."""

import json

import pytest

import ovbench
from ovbench.bench.plan import plan_cases
from ovbench.bench.request import Request
from ovbench.bench.trial import Trial
from ovbench.engines.base import Candidate
from ovbench.engines.benchmark_app import setup
from ovbench.engines.registry import ENGINES
from ovbench.engines.workloads import random_prompt
from ovbench.results.store import RunFolder
from ovbench.runtime.variant import Variant
from tests import tiny
from tests.bench.playback import Playback


def test_an_engine_of_ones_own_gets_flags_keywords_sweep_keys_and_rows(copy, monkeypatch):
    monkeypatch.setitem(ENGINES, Playback.name, Playback)
    flags = ("--engine", "playback", "--pace", 4, "--batch", "2,3", "--context", 8, "--seconds", 0)
    done = tiny.cli("run", "models/tiny/fp32", *flags, "--format", "json", cwd=copy.root)
    rows = json.loads(done.stdout)
    assert [(row["phase"], row["latency_ms"], row["tokens_per_s"]) for row in rows if row["batch"] == 2] == [
        ("step", 8, 250),
        ("prefill", 64, 250),
        ("decode", 8, 250),
    ]
    assert (rows[0]["engine"], rows[0]["load_ms"], rows[0]["notes"]) == ("playback", 1.5, "Nothing ran.")
    assert {row["reason"] for row in rows if row["batch"] == 3} == {"It plays no more than two sequences."}
    with pytest.raises(ovbench.InputError, match="--pace is for --engine playback"):
        ovbench.run(copy.model, pace=4)

    (copy.root / "s.yaml").write_text(
        "models: models/tiny\nrecipes: fp32\nengines: playback\npace: 5\n"
        "input_lengths: 8\nbatch_sizes: 1, 3\nseconds: 0"
    )
    rows = ovbench.sweep(copy.root / "s.yaml", out=copy.root / "models", results=copy.root / "results")
    assert [(row["status"], row["latency_ms"]) for row in rows] == [("ok", 40), ("ok", 5), ("skipped", None)]


def prepared(built, folder, **keywords):
    request = Request.of({"context": 24, "new_tokens": 4, "kv_dtype": "f32"} | keywords, times=True)
    candidate = Candidate.of(Variant.open(built.model / "fp32"))
    (planned,) = plan_cases(candidate, request.engines, request.workloads)
    trial = Trial(planned, RunFolder(folder), request.workspace)
    trial.prepare(seconds=0)
    return trial.setup


@pytest.mark.parametrize("phase", ["step", "prefill", "decode"])
@pytest.mark.parametrize("engine", ["benchmark_app", "openvino"])
def test_a_session_runs_one_prompt_or_one_token_at_a_time(built, tmp_path, monkeypatch, engine, phase):
    monkeypatch.setattr(setup, "_EXPENSIVE_PRODUCTS", 0)  # So that a prompt is warmed with its beginning.
    monkeypatch.setattr(setup, "_WARMING_TOKENS", 5)
    workload = "step" if phase == "step" else "generate"
    with prepared(built, tmp_path, engine=engine, workload=workload).open(phase) as session:
        length, turns = session.ready(), []
        for count in (1, 1, 4, 3):  # Three times through three new tokens.
            session.worker.pause()
            turns.append((session.prefill if phase == "prefill" else session.next_token)(count))
        report, peak = session.report(), session.worker.peak_rss_mb()
    assert [len(timed.latencies_ms) for timed in turns] == [1, 1, 4, 3]
    assert min(latency for timed in turns for latency in timed.latencies_ms) > 0
    assert report["properties"]["INFERENCE_PRECISION_HINT"] == "f32"
    assert min(report["compile_ms"], peak) > 0
    assert phase != "decode" or length == 3
    if (engine, phase) == ("openvino", "decode"):  # The cache was trimmed, and the prompt not run again.
        prompt = random_prompt(tiny.VOCABULARY, 1, 24)
        assert report["tokens"] == tiny.greedy_tokens(built.checkpoint, prompt, 4)

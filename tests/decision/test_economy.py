"""`recommend` works only where that can change the answer, and says what it is doing."""

import contextlib
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

import ovbench
from ovbench.bench.scoring import reference
from ovbench.bench.scoring.cutting import Cut, Window
from ovbench.bench.scoring.stages import is_settled, stages_of
from ovbench.bench.scoring.windows import Windows
from ovbench.decision.question import ask
from ovbench.results.fields import Row
from ovbench.results.schema import Quality
from ovbench.system import plan_display
from ovbench.system.child import call_in_child
from ovbench.system.console import say, status
from ovbench.text.corpus import Text
from tests import tiny

QUICK = {
    "context": 16,
    "new_tokens": 4,
    "rounds": 1,
    "seconds": 0,
    "data": "scoring.txt",
    "window": 32,
    "draft": "off",
}


@pytest.fixture
def here(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    Path("scoring.txt").write_text(
        f"{copy.root.parent.name} {time.time_ns()} " + tiny.prose(2)
    )  # Not yet cached.
    return copy


@pytest.mark.parametrize(
    ("dtype", "objective", "batch", "names"),
    [
        ("bfloat16", "decode", 1, "bf16 int8 w4a8"),
        ("float16", "prefill", 1, "fp16 int8 w8a8 w4a8"),
        ("float32", "decode", 8, "fp32 int8 w8a8 w4a8"),
    ],
)
def test_the_usual_candidates_follow_the_checkpoint_and_the_objective(here, dtype, objective, batch, names):
    config = json.loads((here.checkpoint / "config.json").read_text())
    (here.checkpoint / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    question = ask(["Tiny"], objective, {"context": 16, "batch": batch, "out": "new"}, dry_run=True)
    assert question.orders[0].target.names == names.split()


def test_scores_stop_when_they_are_clear_and_another_budget_needs_no_work(here, capfd):
    def decide(budget, **more):
        found = ovbench.recommend(
            "models/tiny",
            recipe="fp32,w8a8-sparse70",
            kernel="stock",
            max_perplexity_increase=budget,
            **QUICK,
            **more,
        )
        return found, {row["variant"]: row for row in found.rows}, capfd.readouterr().err

    first, rows, said = decide("5%")
    assert (rows["fp32"]["windows"], rows["fp32"]["planned_windows"]) == (2, 16)
    assert re.search(r"1\. Running tiny itself.*\n.*2\. Scoring.*\n.*3\. Timing", said)
    tokens = np.array(tiny.tokenizer_of(here.checkpoint).encode(here.scoring.read_text())[: 16 * 32])
    spread = tokens.reshape(16, 32)[::8]
    assert rows["fp32"]["perplexity"] == pytest.approx(tiny.perplexity(here.checkpoint, spread), rel=1e-3)
    assert "stored" not in first.provenance
    text = first.render()
    for name, row in rows.items():
        (mark,) = re.findall(rf"(?m)^{name} .*(\[\d\])", text)
        assert f"Perplexity {mark}: {row['windows']} " in text

    second, again, said = decide("90%")
    assert "This takes" not in said and "stored results, and `--force` measures again" in second.provenance
    assert second.provenance.startswith(first.provenance)
    assert [row["tokens_per_s"] for row in again.values()] == [row["tokens_per_s"] for row in rows.values()]

    forced, _, said = decide("5%", force=True)
    assert "Timing" in said and "itself" not in said and "stored" not in forced.provenance
    assert decide("5%", windows=16)[1]["fp32"]["windows"] == 16


def test_a_score_goes_on_while_the_budget_is_within_its_interval():
    def settles(*excess, kl=0.0):
        losses = {"window_losses": [2 + more for more in excess], "reference_losses": [2] * 4}
        limits = {"allowed_increase": 0.05, "allowed_kl": 0.05, "window_divergences": [kl, 0, 0, 0]}
        return is_settled(Quality(perplexity=9, text="", text_sha256="", window=32, **losses, **limits))

    def sizes(count, tokens=500, chats=(), kinds=()):
        windows = Cut([Window(None, np.zeros(tokens), np.ones(tokens, bool), 0)] * count)
        return [len(stage) for stage in stages_of(Windows(Text("", "", "", chats), windows, tokens, kinds))]

    assert settles(0.01, 0.02, 0.01, 0.02) and settles(0.2, 0.21, 0.22, 0.2, kl=0.1)
    assert not settles(0.01, 0.06, 0.03, 0.04) and not settles(0.01, 0.02, 0.01, 0.02, kl=0.1)
    assert [sizes(count) for count in (16, 9, 3)] == [[4, 8, 16], [5, 9], [3]]
    assert sizes(20, kinds=["a"] * 16 + ["b"] * 4) == [8, 12, 20]
    assert sizes(16, tokens=130, chats=("a chat",)) == [8, 16]


def test_later_stages_give_the_score_of_all_windows_and_run_the_source_only_on_theirs(here, monkeypatch):
    stored, store = [], reference.Reference.store
    monkeypatch.setattr(reference, "_QUICK_PRODUCTS", 0)
    monkeypatch.setattr(
        reference.Reference,
        "store",
        lambda it, *given: stored.append(len(it.missing(given[0]))) or store(it, *given),
    )
    monkeypatch.setattr("ovbench.bench.scoring.on_text.is_settled", lambda *_: False)
    (staged,) = ovbench.recommend("models/tiny/w8a8", kernel="stock", **QUICK).rows
    assert [count for count in stored if count] == [4, 4, 8] and staged["planned_windows"] is None
    (whole,) = ovbench.evaluate("models/tiny/w8a8", data="scoring.txt", window=32, force=True)
    assert all(staged[key] == whole[key] for key in ("perplexity", "kl_divergence", "windows"))


def test_the_source_runs_once_for_a_text(here, monkeypatch):
    calls = []
    monkeypatch.setattr(
        reference, "call_in_child", lambda *given: calls.append(given) or call_in_child(*given)
    )
    scoring = {"data": "scoring.txt", "window": 32, "windows": 2}
    (first,) = ovbench.evaluate("models/tiny/w8a8", **scoring)
    runs = [call for call in calls if call[0].__name__ == "_store"]
    (second,) = ovbench.evaluate("models/tiny/w8a8", results="elsewhere", **scoring)
    assert len(runs) == 1 and [call for call in calls if call[0].__name__ == "_store"] == runs
    assert first["kl_divergence"] == second["kl_divergence"] > 0


def estimate(variant, kernel, tokens_per_s, bits, memory_mb=100):
    return Row(
        variant=variant, kernel=kernel, engine="genai", weight_bits=bits, estimated_tokens_per_s=tokens_per_s,
        estimated_ttft_ms=10, estimated_memory_mb=memory_mb, estimated_disk_mb=1,
    )  # fmt: skip


def test_what_cannot_win_or_fit_is_neither_built_nor_measured(here, monkeypatch):
    rows = [
        estimate("fp32", "stock", 10, 32),
        estimate("int8", "stock", 20, 8),
        estimate("int8", "packed", 30, 8),
        estimate("w4a8", "stock", 15, 4.6),
        estimate("w4a8", "packed", 50, 4.6, memory_mb=1e9),
    ]
    monkeypatch.setattr("ovbench.decision.candidates.SMALL_WEIGHTS", 0)
    monkeypatch.setattr("ovbench.decision.candidates.probe", lambda *_: (rows, "2026-01-01T00:00"))
    decision = ovbench.recommend("models/tiny", windows=2, **QUICK)
    assert {(row["variant"], row["kernel"]) for row in decision.rows} == {
        ("fp32", "stock"),
        ("int8", "packed"),
    }
    assert not Path("models/tiny/w4a8").exists()
    assert all(
        words in decision.sentences[-1]
        for words in (
            "w4a8 was not tried, as int8 (packed kernel) is faster, by an estimated 2.0 times.",
            "int8 on OpenVINO's kernel was not tried",
            "w4a8 (packed kernel) was not tried, as it does not fit",
        )
    )
    named = ovbench.recommend("models/tiny", recipe="int8", kernel="stock,packed", windows=2, **QUICK)
    assert len(named.rows) == 3


def test_the_display_goes_on_while_a_step_says_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(plan_display, "_SECONDS_BETWEEN_LOG_LINES", 0.01)
    said, line = "", "[1/2, ~15 min left] Building: block 3\n"
    log = tmp_path / "log"  # Reading pytest's own capture empties it, which can lose a thread's line.
    with log.open("w") as file, contextlib.redirect_stderr(file), plan_display.displayed_plan() as display:
        display.plan({"Building": 600, "Timing": 300})
        display.begin("Building")
        call_in_child(status, "block 3")
        say("It stays.")
        deadline = time.monotonic() + 30
        while said.count(line) < 3 and time.monotonic() < deadline:
            said = log.read_text()
    said = log.read_text()
    assert said.startswith("This takes roughly 15 min:\n  1. Building, ~10 min\n  2. Timing, ~5 min\n")
    assert said.count(line) >= 3 and "\nIt stays.\n" in said

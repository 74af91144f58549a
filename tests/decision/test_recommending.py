import json
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import ovbench
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.recommendation import recommend
from ovbench.decision.wording import Topic
from ovbench.results.budget import Budget, Check, budget_keys
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from tests import tiny
from tests.results.factory import generated, scored

BUDGET = Budget(0.05)
QUICK = {
    "context": 16,
    "new_tokens": 4,
    "rounds": 1,
    "seconds": 0,
    "data": "scoring.txt",
    "window": 48,
    "windows": 3,
    "draft": "off",
}


def said(found):
    return " ".join(found.sentences)


def judged(increase):
    return budget_keys([Check("perplexity", "", increase, increase, increase, 100, 0.05)])


def test_the_recommendation_is_the_fastest_within_the_budget():
    measured = {
        "fp32": (40, 20.0),
        "w8a8": (20, 20.4),
        "int8": (25, 20.6),
        "int4": (14, 23.0),
        "sparse": (15, 60.0),
    }
    records = []
    for name, (ms, perplexity) in measured.items():
        records += [generated(name, [ms, ms * 1.01]), scored(name, perplexity, "t", "1", 0.05)]
        records[-2].result.subject.sparsity = 0.7 if name == "sparse" else 0
        records[-2].result.subject.weight_bits = {"fp32": 32, "int4": 4.5}.get(name, 8)
    found = recommend(make_rows(records), BUDGET)
    assert [row["variant"] for row in found.rows if row["recommended"]] == ["w8a8"]
    assert [row["variant"] for row in found.rows if row["on_frontier"]] == ["int4", "w8a8", "fp32"]
    assert "Dense int4 beats the fastest sparse variant, sparse, in speed" in found.sentences[-1]
    noisy = [
        replace(row, speedup_low=1.0, speedup_high=4.0, verdict="not resolved") for row in make_rows(records)
    ]
    assert "speeds are within the noise" in recommend(noisy, BUDGET).sentences[-1]
    assert "runner-up is int8. It writes 39.8 tokens a second, and its perplexity is 3.0% higher" in said(
        found
    )
    compressed = [row for row in noisy if row.variant != "fp32"]
    for int8, ending in ((1.87, "int8. --precision 3% may settle that."), (1.99, "runner-up, int8.")):
        close = [replace(row, speedup=int8) if row.variant == "int8" else row for row in compressed]
        assert recommend(close, BUDGET).topics[Topic.DOUBT][-1].endswith(ending)
    assert (
        "No form of m is known to stay"
        in recommend([replace(row, **judged(1)) for row in noisy], BUDGET).sentences[0]
    )
    assert found.sentences[:2] == [
        "Deploy w8a8, the 8-bit form of m.",
        "It writes 49.8 tokens a second, 2.00 times as fast as the uncompressed 32-bit model (fp32).",
    ]
    gain = recommend([replace(row, **judged(row.variant != "w8a8")) for row in noisy], BUDGET).sentences[1]
    assert "cannot tell whether that is faster or slower" in gain and "times" not in gain


def test_a_noisy_baseline_does_not_make_a_tie_of_two_others():
    measured = {"fp32": ([40, 46, 36], 20.0), "w8a8": ([20, 20.1, 20], 20.2), "int4": ([18, 18, 18.1], 20.8)}
    records = []
    for name, (times, perplexity) in measured.items():
        records += [generated(name, times), scored(name, perplexity, "t", "1", 0.05)]
        records[-2].path = Path(f"timed-{name}.json")
        records[-2].result.subject.weight_bits = {"fp32": 32, "int4": 4.5}.get(name, 8)
    rows = make_rows(records)
    assert [recommend(rows, BUDGET, "decode", known).best["variant"] for known in (records, ())] == [
        "int4",
        "w8a8",
    ]


def test_the_figures_agree_with_the_order_and_the_better_quality_wins_a_tie():
    def row(name, ms, speedup, margin, increase):
        return Row(
            variant=name, phase="decode", baseline="fp32", paired=True, latency_ms=ms, tokens_per_s=1000 / ms,
            speedup=speedup, speedup_low=speedup - margin, speedup_high=speedup + margin, perplexity=20,
            perplexity_increase=increase, **judged(increase),
        )  # fmt: skip

    noisy = recommend([row("fp32", 10, 1, 0, 0), row("int8", 11, 1.04, 0.1, 0.01)], BUDGET)
    assert noisy.best["variant"] == "fp32" and "ties for first place" in said(noisy)
    across = said(recommend([row("fp32", 10, 1, 0, 0), row("a", 5, 2, 0.1, 0.01)], BUDGET, reference="large"))
    assert "perplexity is no higher than large's." in across and "original model" not in across
    rows = [
        row("fp32", 10, 1, 0, 0),
        row("a", 11, 2, 0.1, 0.04),
        row("b", 7, 1.5, 0.1, 0.03),
        row("c", 6, 1.45, 0.1, 0.01),
    ]
    found = recommend(rows, BUDGET)
    assert [(row["variant"], row["tokens_per_s"]) for row in found.rows] == [
        ("a", 200),
        ("b", 150),
        ("c", 145),
        ("fp32", 100),
    ]
    assert found.best["variant"] == "a" and "runner-up is c" in said(found)


@pytest.mark.parametrize(
    ("objective", "best", "words"),
    [
        ("decode", "a", "100 tokens a second"),
        ("prefill", "b", "512 tokens in 50.0 ms"),
        ("memory", "c", "against 900 MB for the uncompressed"),
    ],
)
def test_each_objective_has_its_own_winner(objective, best, words):
    records = []
    for name, (token, prompt, memory) in {
        "fp32": (40, 400, 900),
        "a": (10, 300, 500),
        "b": (20, 50, 500),
        "c": (30, 300, 200),
    }.items():
        records += [generated(name, [token] * 3), scored(name, 20, "t", "1", 0.05)]
        for measured in records[-2].result.rounds:
            measured.peak_rss_mb, samples = memory, measured.phases["prefill"]
            samples.latencies_ms, samples.tokens_per_s = [prompt], 1 / prompt
    found = recommend(make_rows(records), BUDGET, objective)
    assert found.best["variant"] == best and words in found.sentences[1]


@pytest.mark.parametrize(
    ("kept", "broken", "words", "may_be_best"),
    [(15, 16, "15 users", False), (15, 20, "15 to 19 users", True), (15, None, "at least 15 users", True),
     (40, 42, "40 users", True)],
)  # fmt: skip
def test_an_unsettled_capacity_reads_as_a_range_and_may_be_the_best(kept, broken, words, may_be_best):
    row, goal = Row(capacity=kept, capacity_broken_at=broken, tokens_per_s=90), OBJECTIVES["capacity"]
    assert goal.figure(row).startswith(f"{words} at ")
    assert goal.is_close(row, Row(capacity=kept + 4), None) == may_be_best


@pytest.mark.slow
def test_a_decision_fits_a_ticket_and_its_commands_run_as_printed(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    decision = ovbench.recommend("models/tiny", recipe="w8a8", output="decision.html", **QUICK)
    assert [
        (row["variant"], row["kernel"])
        for row in sorted(decision.rows, key=lambda row: row["kernel"] + row["variant"])
    ] == [
        ("w8a8", "packed"),
        ("fp32", "stock"),
        ("w8a8", "stock"),
    ]
    best, text = decision.best, decision.render("markdown")
    rates = [row["tokens_per_s"] for row in decision.rows]
    (baseline,) = (row["tokens_per_s"] for row in decision.rows if row["variant"] == "fp32")
    assert (
        rates
        == sorted(rates, reverse=True)
        == pytest.approx([baseline * row["speedup"] for row in decision.rows])
    )
    assert best["degraded"] is False and best["kl_divergence"] <= decision.rows[0]["kl_divergence"] + 1e-6
    assert len(text.splitlines()) <= 40 and text.startswith(f"## Deploy {best['variant']}")
    assert all(
        words in text
        for words in ("runner-up", "of memory", "Measured on 20", "openvino 20", "scoring.txt", "Machine: ")
    )
    exporting, repeating = (
        shlex.split(line)[1:] for line in text.splitlines() if line.startswith("    ovbench")
    )
    folder = Path(tiny.cli(*exporting, cwd=copy.root).stdout.strip())
    readme = (folder / "README.md").read_text()
    assert all(
        words in readme
        for words in ("Its source is Tiny ", f"{best['perplexity']:.1f}", "decode gain", "LLMPipeline")
    )
    assert "Warning." not in readme.partition("##")[0] and "not measured" not in readme
    page = Path("decision.html").read_text()
    assert page.index("Deploy") < page.index("ovbench export") < page.index("<table") < page.index("<figure")
    again = tiny.cli(*repeating, "--kernel", "stock", "--format", "json", cwd=copy.root)
    assert (
        "This takes roughly" in again.stderr
        and sum(row["recommended"] for row in json.loads(again.stdout)) == 1
    )


def test_capacity_as_the_objective(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    given = QUICK | {
        "recipe": "fp32",
        "objective": "capacity",
        "requests": 2,
        "batched_tokens": 2,
        "slo": "ttft=99s",
    }
    text = " ".join(ovbench.recommend("models/tiny", **given).render().split())
    assert "fp32 deploy at least 2 " in text and "serves at least 2 users" in ovbench.report()
    assert re.search(r"(?m)^fp32 +2 .* kept", ovbench.report())
    assert "at least 2 users" in text and "99 s for the first token" in text and "TPOT ms" in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--context 8,16", "for one --context"),
        ("--objective speed", "Unknown objective"),
        ("--workload step", "Leave out --workload"),
        ("--objective capacity --users 4", "finds the users itself"),
        ("--engine torch", "Leave out --engine"),
        ("--format csv", "Unknown format"),
    ],
)
def test_a_request_without_one_answer_is_refused(built, tmp_path, flags, words):
    assert words in tiny.cli("recommend", built.model, *flags.split(), cwd=tmp_path, expect=2).stderr


def test_a_synthetic_or_degraded_export_warns(toy, copy, capfd):
    folder = ovbench.export("models/toy/fp32")
    assert (
        "synthetic weights" in capfd.readouterr().err and "**Warning.**" in (folder / "README.md").read_text()
    )
    (row,) = ovbench.evaluate(copy.model / "fp32", data=copy.scoring, window=16, windows=2)
    result = json.loads(Path(row["result"]).read_text())
    result["quality"]["window_losses"] = [loss + math.log(2) for loss in result["quality"]["window_losses"]]
    Path(row["result"]).write_text(json.dumps(result))
    readme = (ovbench.export(copy.model / "fp32") / "README.md").read_text()
    assert (
        "is degraded: its perplexity is +100" in capfd.readouterr().err
        and "Its speed was not measured" in readme
    )


def test_report_and_compare_from_python(tmp_path):
    for name, ms in (("old", 10), ("new", 20)):
        (tmp_path / f"{name}.json").write_text(
            generated("fp32", [ms, ms * 1.01, ms * 0.99]).result.model_dump_json()
        )
    changes = ovbench.compare(tmp_path / "old.json", tmp_path / "new.json", fail_slower="10%")
    assert [(change["fails"], round(change["change"], 2)) for change in changes] == [(True, 1), (True, 1)]
    text = ovbench.report(tmp_path / "old.json", filter="phase=decode", output=tmp_path / "a.md")
    assert "| fp32 | 100 | baseline |" in text == (tmp_path / "a.md").read_text()

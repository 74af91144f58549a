"""What every engine owes, and that a new engine or workload needs nothing but its class."""

import itertools
import json
from typing import Annotated

import pytest

import ovbench
from ovbench.bench.workloads.base import Lengths, Workload
from ovbench.bench.workloads.passes import PassMethod
from ovbench.bench.workloads.registry import WORKLOADS
from ovbench.bench.workloads.turns import Phase
from ovbench.engines.registry import ENGINES
from ovbench.engines.sessions import Call
from ovbench.results.schema import Kind
from ovbench.system.settings import Flag, Several
from tests import tiny
from tests.bench.playback import Playback
from tests.bench.test_run import result_of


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
        "models: models/tiny\nrecipes: fp32\nengines: playback\npace: 5, 6\ninput_lengths: 8\nseconds: 0"
    )
    rows = ovbench.sweep(copy.root / "s.yaml", out=copy.root / "models", results=copy.root / "results")
    assert [(row["other_settings"], row["latency_ms"]) for row in rows[1::2]] == [
        ("pace=5.0", 5),
        ("pace=6.0", 6),
    ]


class RankingSettings(Lengths):
    documents: Annotated[Several[int], Flag("N,...", "To rank.", sweep=True, needs_owner="--documents")] = (
        2,
    )


class Ranking(Workload):
    """Prompts alone, as a reranker has them."""

    name, kind, settings_type = "rank", Kind.GENERATION, RankingSettings

    def works(self):
        for context, documents in itertools.product(self.settings.context, self.settings.documents):
            yield {"batch": 1, "context": context, "new_tokens": 2, "documents": documents}

    def method(self, timing):
        documents = timing.trials[0].result.case.work.documents
        return PassMethod(timing, [Phase("document", Call.PROMPT, 0, least_cycles=documents)])


def test_a_workload_of_ones_own_runs_on_a_real_engine_with_its_flags_rows_and_table(toy, monkeypatch):
    monkeypatch.setitem(WORKLOADS, Ranking.name, Ranking)
    flags = ("--recipe", "fp32,w8a8", "--workload", "rank", "--documents", 7, "--context", 16, "--rounds", 1)
    table = " ".join(tiny.cli("run", "toy", *flags, cwd=toy).stdout.split())
    assert (
        "toy (synthetic weights): rank, context 16" in table
        and "documents=7" in table
        and "baseline" in table
    )
    rows = [row for row in ovbench.load_results() if row["workload"] == "rank"]
    assert [(row["engine"], row["phase"], row["paired"]) for row in rows] == [("genai", "document", True)] * 2
    assert rows[1]["tokens_per_s"] == pytest.approx(16_000 / rows[1]["latency_ms"])
    assert len(result_of(rows[1])["rounds"][0]["phases"]["document"]["cycles"]) == 7
    with pytest.raises(ovbench.InputError, match="--documents is for --workload rank"):
        ovbench.run("toy", documents=3)
    tiny.edit("sweep.yaml", "workloads: step", "workloads: [step, rank]\ndocuments: [3, 4]")
    assert [row["status"] for row in ovbench.sweep("sweep.yaml", dry_run=True)] == [
        "ok",
        "planned",
        "planned",
    ]


@pytest.mark.parametrize("engines", ["benchmark_app", "openvino,benchmark_app"])
def test_generate_on_benchmark_app_says_what_to_do_instead(toy, engines):
    with pytest.raises(ovbench.InputError, match=r"no longer times `generate`.*Leave out the engine"):
        ovbench.run("toy", engine=engines, workload="generate")
    tiny.edit("sweep.yaml", "workloads: step", f"workloads: generate\nengines: {engines}")
    assert "no longer times" in ovbench.sweep("sweep.yaml", dry_run=True)[-1]["reason"]

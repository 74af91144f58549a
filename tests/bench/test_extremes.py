"""Ordinary sizes and paths work, absurd ones are refused at once, and a kill leaves nothing false behind."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ovbench
from ovbench import InputError
from ovbench.artifacts.variant import Variant
from ovbench.system.scratch import scratch_folder
from tests import tiny
from tests.bench import playback
from tests.bench.test_run import run_script

QUICK = {"context": 8, "new_tokens": 3, "rounds": 1, "seconds": 0}


def test_any_characters_in_a_path(toy, tmp_path, monkeypatch):
    odd = "a=b=c, d:e [f]*{g} 'h\" $i;#%s\\ \u00e9\u6a21"
    models = Path(shutil.copytree("models", tmp_path / f"m {odd}", symlinks=True))
    (tmp_path / odd).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / odd))
    reports = ["-report_type", "no_counters", "-report_folder", str(models / "toy")]
    rows = ovbench.run(models / "toy/w8a8", results=tmp_path / odd / "r", benchmark_app_args=reports, **QUICK)
    assert [row["status"] for row in rows] == ["ok"] * 3, rows[0]["reason"]
    assert (models / "toy/benchmark_report.csv").exists()
    assert (rows[0]["schedule"], "as -report_type needs" in rows[0]["notes"]) == ("rounds", True)
    (row,) = ovbench.run(models / "toy/w8a8", results=tmp_path / odd / "r", workload="step", **QUICK)
    assert (row["status"], row["schedule"]) == ("ok", "turns")
    assert "Median" in run_script(rows[0]["script"]).stdout


def test_a_path_that_is_no_text_is_refused(toy):
    folder = Path("models").rename(os.fsdecode(b"latin \xe9"))
    assert "not valid UTF-8" in tiny.cli("run", folder / "toy/fp32", cwd=toy, expect=2).stderr


def test_synthetic_2_of_4_in_bf16_counts_negative_zeros(toy):
    (folder,) = ovbench.compress("toy", "w8a8-2of4", set={"quantize.scheme": "bf16"})
    assert Variant.open(folder).audit.sparsity == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    "command", [("compress", "--recipe", "fp32"), ("inspect",), ("run", "--engine", "torch")]
)
@pytest.mark.parametrize(
    "sizes", ["hidden_size: 256, num_hidden_layers: 1000000", "hidden_size: 4000000, n_layer: 2"]
)
def test_an_absurd_card_is_refused_with_an_estimate(tmp_path, command, sizes):
    (tmp_path / "deep.yaml").write_text(f"config: {{model_type: llama, num_attention_heads: 4, {sizes}}}")
    done = tiny.cli(*command, "deep.yaml", cwd=tmp_path, expect=2)
    assert "TB of disk" in done.stderr and "1,024 layers" in done.stderr


@pytest.mark.parametrize(
    "keywords",
    [
        {"threads": 10**6}, {"streams": 10**6}, {"batch": 10**9}, {"context": 10**12}, {"rounds": 10**9},
        {"seconds": 10**9}, {"time_limit": "inf"}, {"time_budget": "nan"}, {"windows": 10**9},
    ],
)  # fmt: skip
def test_an_absurd_number_is_refused_by_its_flag(keywords):
    with pytest.raises(InputError, match=f"--{next(iter(keywords)).replace('_', '-')} "):
        ovbench.run("nowhere", **keywords)


@pytest.mark.parametrize(
    "arguments",
    [
        "run x --precision",
        "eval x --max-perplexity-increase",
        "recommend x --max-perplexity-increase",
        "compare a b --fail-slower",
        "compare a b --fail-perplexity",
    ],
)
def test_a_bare_fraction_is_no_percentage(tmp_path, arguments):
    done = tiny.cli(*arguments.split(), "0.5", cwd=tmp_path, expect=2)
    assert "0.5 is ambiguous. Write 0.5%, or 50%." in done.stderr


@pytest.mark.parametrize(
    ("schedule", "passes", "missing"),
    [
        ("rounds", 0, "not timed"),
        ("rounds", 15, "rounds are in"),
        ("rounds", 40, "--precision 0.1% is not"),
        ("turns", 15, "1 of 3 rounds are in"),
        ("turns", 35, "--precision 0.1% is not"),
    ],
)
def test_a_stopped_run_says_so_in_every_row(tmp_path, schedule, passes, missing):
    latencies = iter(range(10, 10 + passes))

    def latency(_):
        return next(latencies, None) or sys.exit()

    with pytest.raises(SystemExit):
        playback.run(tmp_path, ("fp32", "w8a8"), latency, precision="0.1%", schedule=schedule)
    rows = ovbench.load_results(tmp_path)
    assert [(row["status"], row["cause"], missing in row["reason"]) for row in rows] == [
        ("failed", "interrupted", True)
    ] * 2


def test_a_score_that_was_never_reached_reads_as_unfinished(copy):
    with playback.registered(lambda _: sys.exit()), pytest.raises(SystemExit):
        flags = {"eval": True, "data": copy.scoring, "window": 8, "windows": 1, "results": copy.root / "r"}
        ovbench.run(copy.model / "fp32", engine="playback", workload="step", **QUICK | flags)
    assert [row["reason"].split(".")[0] for row in ovbench.load_results(copy.root / "r")] == [
        "Unfinished: it was not timed", "Unfinished: it was not scored",
    ]  # fmt: skip


def test_the_next_command_clears_a_killed_ones_folders_and_no_others(toy, tmp_path, monkeypatch):
    (temporary := tmp_path / "t").mkdir()
    (temporary / "ovbench-notes").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    environment = {"TMPDIR": str(temporary)}
    victim = subprocess.Popen(
        tiny.command("export", "models/toy/mine", "--last-logits"), env=os.environ | environment
    )
    while not (list(temporary.glob("*/elsewhere")) and list(Path().glob("exports/.*.partial/config.json"))):
        assert victim.poll() is None
        time.sleep(0.01)
    victim.kill()
    victim.wait()
    # The kill may fall between the making of a folder and its marking. Such a folder holds no data.
    unmarked = {
        path for path in temporary.iterdir() if {"unlocked"} >= {file.name for file in path.iterdir()}
    }
    assert temporary / "ovbench-notes" in unmarked < set(temporary.iterdir())
    with scratch_folder() as alive:
        tiny.cli("list", cwd=toy, env=environment)
        assert set(temporary.iterdir()) == {alive, *unmarked}
    assert not list(Path("exports").glob(".ovbench-*"))


@pytest.mark.parametrize("engine", ["genai", "openvino", "torch"])
def test_a_batch_whose_activations_do_not_fit_is_skipped_at_once(toy, engine):
    """Its weights and cache alone would fit the memory that it is told of. The limit guards this machine."""
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30));"
        "import ovbench.system.machine as machine; machine.available_memory = lambda: 20e9;"
        "from ovbench.cli.main import main; main()"
    )
    flags = f"run models/toy --recipe fp32 --engine {engine} --workload generate --batch 60000 --context 200"
    done = subprocess.run(
        [sys.executable, "-c", program, *flags.split(), "--format", "json"], capture_output=True
    )
    (row,) = json.loads(done.stdout)
    assert row["status"] == "skipped" and "cache and activations need" in row["reason"]


def test_a_u4_cache_runs(toy):
    given = {"workload": "generate", "context": 16, "new_tokens": 4, "rounds": 1, "seconds": 0}
    rows = ovbench.run("models/toy/fp32", engine="genai,openvino", kv_dtype="u4", **given)
    assert {(row["status"], row["kv_dtype"]) for row in rows} == {("ok", "u4")}

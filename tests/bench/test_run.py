import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ovbench
from ovbench.results.benchmark_app_log import parse_log
from tests import tiny

QUICK = {"context": 24, "new_tokens": 4, "seconds": 0, "rounds": 1}
QUICK_FLAGS = ("--context", 24, "--new-tokens", 4, "--seconds", 0, "--format", "json")
TOOLS = Path(sys.executable).parent


def run_script(script, **environment):
    return subprocess.run(
        ["bash", script], cwd="/", capture_output=True, text=True, env=os.environ | environment
    )


def result_of(row, root="."):
    return json.loads(Path(root, row["script"]).with_suffix(".json").read_text())


def perplexity_of(xml, root):
    """On two windows of 32 tokens."""
    import torch
    from tokenizers import Tokenizer

    ids = (
        Tokenizer.from_file(str(root / "Tiny/tokenizer.json")).encode((root / "scoring.txt").read_text()).ids
    )
    windows = np.array(ids[:64]).reshape(2, 32)
    logits = torch.from_numpy(tiny.openvino_logits(xml, windows, prompt=32)[:, :-1])
    return (
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.from_numpy(windows[:, 1:]))
        .exp()
        .item()
    )


@pytest.fixture(scope="module")
def main_job(built, once):
    def fill(root):
        shutil.copytree(built.root, root, symlinks=True, dirs_exist_ok=True)
        flags = ("--rounds", 2, "--kernel", "stock", "--eval", "--data", "scoring.txt", "--window", 32)
        done = tiny.cli(
            "run", "models/tiny", *QUICK_FLAGS, *flags, "--windows", 2, "--schedule", "rounds", cwd=root
        )
        (root / "rows.json").write_text(done.stdout)

    root = once("main job", fill)
    return root, json.loads((root / "rows.json").read_text())


def test_the_main_job_gives_a_full_row_for_each_variant_and_phase(main_job):
    root, rows = main_job
    assert {(row["variant"], row["phase"]) for row in rows} == {
        (variant, phase)
        for variant in ("fp32", "w8a8", "w8a8-sparse70")
        for phase in ("step", "prefill", "decode")
    }
    dense = {row["phase"]: row for row in rows if row["variant"] == "fp32"}
    for row in rows:
        assert (row["status"], row["baseline"], row["inference_precision"]) == ("ok", "fp32", "f32")
        assert row["kv_dtype"] == ("f32" if row["phase"] == "step" else "f16")
        ours, theirs = (
            [
                np.median(measured["phases"][row["phase"]]["latencies_ms"])
                for measured in result_of(other, root)["rounds"]
            ]
            for other in (row, dense[row["phase"]])
        )
        ratios = np.log(theirs) - np.log(ours)
        assert row["speedup"] == pytest.approx(np.exp(ratios.mean()))
        margin = np.log(row["speedup_high"] / row["speedup"])
        assert np.log(row["speedup"] / row["speedup_low"]) == pytest.approx(margin)
        assert margin >= 12.706 * abs(ratios[0] - ratios[1]) / 2  # Student's t for two rounds.
        assert (row["int8_share"] > 0.7) if row["variant"] != "fp32" else (row["int8_share"] == 0)
        assert (
            (row["sparsity"] >= 0.7)
            == (row["sparse_decompression"] is not None)
            == ("sparse" in row["variant"])
        )
        manifest = json.loads((root / "models/tiny" / row["variant"] / "ovbench.json").read_text())
        assert row["int8_share"] == pytest.approx(manifest["audit"]["int8_activation_share"])
        xml = root / "models/tiny" / row["variant"] / "openvino_model.xml"
        assert row["perplexity"] == pytest.approx(perplexity_of(xml, root), rel=1e-3)
        assert row["peak_rss_mb"] > 20


def test_rows_hold_what_benchmark_app_printed(main_job, monkeypatch):
    root, rows = main_job
    monkeypatch.chdir(root)
    for row in rows:
        result = result_of(row)
        rate = result["executed"]["properties"]["CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE"]
        assert float(rate) == pytest.approx(0.6 if "sparse" in row["variant"] else 1)
        assert result["executed"]["properties"]["PERF_COUNT"] == "NO"
        if row["phase"] == "decode":
            assert result["executed"]["fused_attention"]
            assert (row["engine"], result["executed"]["properties"]["NUM_STREAMS"]) == ("genai", "1")
        elif row["phase"] == "step":
            printed = [parse_log(measured["log"]).median_ms for measured in result["rounds"]]
            assert row["latency_ms"] == pytest.approx(sum(printed) / 2)
            assert row["tokens_per_s"] == pytest.approx(sum(1000 / ms for ms in printed) / 2)
            assert "u8 /" not in result["rounds"][0]["log"]


def test_report_gives_the_same_rows_and_a_table_of_100_columns(main_job):
    root, rows = main_job
    assert json.loads(tiny.cli("report", "results", "--format", "json", cwd=root).stdout) == rows
    table = tiny.cli("report", cwd=root).stdout
    assert max(map(len, table.splitlines())) <= 100
    assert all(title in table for title in ("latency ms", "tokens/s", "speed-up", "size", "perplexity"))


def test_scripts_pass_shellcheck_survive_a_move_and_notice_a_changed_model(main_job, tmp_path):
    root, rows = main_job
    moved = Path(shutil.copytree(root, tmp_path / "a b, c:d $x", symlinks=True))
    scripts = sorted({moved / row["script"] for row in rows if row["variant"] == "w8a8-sparse70"})
    assert [script.name.split("_")[:3] for script in scripts] == [
        ["benchmarkapp", "w8a8-sparse70", "step"],
        ["genai", "w8a8-sparse70", "generate"],
    ]
    subprocess.run([TOOLS / "shellcheck", *scripts], check=True)
    for script in scripts:
        done = run_script(script, PATH="/usr/bin:/bin")
        assert done.returncode == 0, done.stdout + done.stderr
        *_, heading, summary = (done.stdout + done.stderr).partition("Medians of this run")[1:]
        if log := parse_log(done.stdout):
            medians = [log.median_ms]
        else:
            medians = [
                statistics.median(phase["latencies_ms"])
                for phase in json.loads(done.stdout)["phases"].values()
            ]
        stored = [row["latency_ms"] for row in rows if moved / row["script"] == script]
        shown = [
            float(side) for pair in re.findall(r"([\d.]+) ms, stored ([\d.]+)", summary) for side in pair
        ]
        assert heading and shown == pytest.approx(
            [side for pair in zip(medians, stored, strict=True) for side in pair], abs=0.0051
        )
    shutil.copy(moved / "models/tiny/w8a8/ovbench.json", moved / "models/tiny/w8a8-sparse70")
    done = run_script(scripts[0])
    assert (done.returncode, done.stdout) == (1, "")
    assert "fingerprint" in done.stderr


def test_names_stay_text_in_scripts(copy):
    folder = (copy.model / "fp32").rename(copy.model / "a'b\n$(touch ran) `touch ran`")
    (row,) = ovbench.run(folder, workload="step", results=copy.root / "results", **QUICK)
    subprocess.run([TOOLS / "shellcheck", row["script"]], check=True)
    assert run_script(row["script"]).returncode == 0
    assert not list(copy.root.rglob("ran"))


def test_a_failed_case_is_a_row_and_the_others_go_on(copy):
    xml = copy.model / "w8a8/openvino_model.xml"
    xml.write_text(xml.read_text().replace('type="FakeQuantize"', 'type="Mystery"'))
    tiny.edit(
        xml.with_name("ovbench.json"), '"checksums"', '"unknown"'
    )  # As in the first release's variants.
    done = tiny.cli(
        "run",
        "models/tiny",
        "--recipe",
        "fp32,w8a8",
        "--workload",
        "step",
        "--rounds",
        1,
        *QUICK_FLAGS,
        cwd=copy.root,
        expect=1,
    )
    good, bad = json.loads(done.stdout)
    assert (good["status"], bad["status"], bad["latency_ms"]) == ("ok", "failed", None)
    assert "Mystery" in bad["reason"]


def test_own_settings_are_used_and_recorded(copy):
    (copy.root / "mine.json").write_text('{"CPU": {"KV_CACHE_PRECISION": "u8", "INFERENCE_NUM_THREADS": 1}}')
    template = "past_key_values.*.key[{batch},3,{past},16]"
    flags = (
        "--load-config",
        "mine.json",
        "--data-shape",
        template,
        "--batch",
        2,
        "--rounds",
        1,
        "--",
        "-niter",
        7,
    )
    rows = json.loads(tiny.cli("run", "models/tiny/fp32", *QUICK_FLAGS, *flags, cwd=copy.root).stdout)
    step, _, decode = rows
    assert (step["data_shape"], step["extra_args"], step["threads"], step["batch"]) == (
        template,
        "-niter 7",
        1,
        2,
    )
    assert step["tokens_per_s"] == pytest.approx(2000 / step["latency_ms"])
    assert result_of({"script": copy.root / step["script"]})["rounds"][0]["phases"]["step"]["passes"] == 7
    assert (decode["kv_dtype"], decode["status"]) == ("u8", "ok")


def test_throughput_mode_counts_all_requests_and_skips_decoding(copy):
    settings = {"streams": 2, "results": copy.root / "results"} | QUICK
    (by_turns,) = ovbench.run(copy.model / "fp32", workload="step", **settings)
    turns_ms = result_of(by_turns)["rounds"][0]["phases"]["step"]["turns_ms"]
    assert (by_turns["streams"], by_turns["tokens_per_s"]) == (2, pytest.approx(1000 / np.median(turns_ms)))
    step, generate = ovbench.run(copy.model / "fp32", schedule="rounds", **settings)
    log = parse_log(result_of(step)["rounds"][0]["log"])
    assert (step["hint"], step["streams"], log.requests) == ("throughput", 2, 2)
    assert step["tokens_per_s"] == pytest.approx(1000 * log.count / log.duration_ms)
    assert generate["status"] == "skipped"
    assert "one request" in generate["reason"]


def narrow_cache(xml):
    """As optimum-intel does by itself on a CPU with bf16."""
    import openvino as ov

    steps = ov.preprocess.PrePostProcessor(model := ov.Core().read_model(xml, config={"ENABLE_MMAP": False}))
    for port in (port for port in model.inputs if "past_key_values" in port.any_name):
        steps.input(port.any_name).tensor().set_element_type(ov.Type.bf16)
    for port in (port for port in model.outputs if "present" in port.any_name):
        steps.output(port.any_name).tensor().set_element_type(ov.Type.bf16)
    ov.save_model(steps.build(), xml, compress_to_fp16=False)


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.slow
def test_a_folder_exported_by_optimum_runs_untouched(built, tmp_path, stateful):
    folder = tmp_path / "theirs" / "int8"
    flags = ("--task", "text-generation-with-past", "--weight-format", "int8", "--disable-convert-tokenizer")
    flags += () if stateful else ("--disable-stateful",)
    tiny.tool("optimum-cli", "export", "openvino", "-m", built.checkpoint, *flags, folder, cwd=tmp_path)
    if not stateful:
        narrow_cache(folder / "openvino_model.xml")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    rows = ovbench.run(
        folder, results=tmp_path / "results", eval=True, data=built.scoring, window=32, windows=2, **QUICK
    )
    assert [(row["model"], row["variant"], row["phase"], row["status"]) for row in rows] == [
        ("theirs", "int8", *(("step", "ok") if not stateful else (None, "skipped"))),
        ("theirs", "int8", "prefill", "ok"),
        ("theirs", "int8", "decode", "ok"),
    ]
    assert rows[-1]["perplexity"] == pytest.approx(
        perplexity_of(built.model / "fp32/openvino_model.xml", built.root), rel=0.02
    )
    assert result_of(rows[-1])["executed"]["fused_attention"]
    assert ("were given as f32" in (rows[-1]["notes"] or "")) == (not stateful)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    subprocess.run([TOOLS / "shellcheck", rows[-1]["script"]], check=True)
    assert run_script(rows[-1]["script"]).returncode == 0
    with (folder / "openvino_model.bin").open("r+b") as weights:
        weights.write(b"changed")
    assert "fingerprint" in run_script(rows[-1]["script"]).stderr


def test_run_builds_only_what_is_missing(copy):
    shutil.rmtree(copy.model / "fp32")
    kept = (copy.model / "w8a8/ovbench.json").stat().st_mtime_ns
    rows = ovbench.run(
        copy.model, recipe="fp32,w8a8", workload="step", results=copy.root / "results", **QUICK
    )
    assert [(row["variant"], row["status"]) for row in rows] == [("fp32", "ok"), ("w8a8", "ok")]
    assert (copy.model / "w8a8/ovbench.json").stat().st_mtime_ns == kept

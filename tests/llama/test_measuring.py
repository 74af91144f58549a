import json
import math
import os
import random
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import ovbench
from ovbench.artifacts.llama.gguf_file import GgufFile
from ovbench.engines.looping import random_prompt
from ovbench.results.disturbances import unused_instructions
from ovbench.system.errors import InputError
from ovbench.system.machine import this_machine
from ovbench.text.tokenizer import load_tokenizer
from tests import tiny
from tests.llama.parts import QUICK, SCORING, flags, logits, rewrite, stored

pytestmark = pytest.mark.llama

FIXED = QUICK | {"flash_attention": "on"}


def result_of(row):
    return json.loads(Path(row["result"]).read_text())


def by_name(rows, phase="decode"):
    return {row["variant"]: row for row in rows if row["phase"] in (phase, None)}


def test_both_engines_take_turns_and_stand_in_one_table(both):
    given = QUICK | SCORING | {"gguf": "F32,Q4_0", "baseline": "q4_0", "format": "json"}
    rows = by_name(json.loads(tiny.cli("run", "models/wide", "--eval", *flags(given), cwd=both).stdout))
    assert {
        name: (row["engine"], row["baseline"], row["baseline_engine"], row["paired"])
        for name, row in rows.items()
    } == {
        "fp32": ("genai", "Q4_0", "llama.cpp", True),
        "F32": ("llama.cpp", "Q4_0", "llama.cpp", True),
        "Q4_0": ("llama.cpp", "Q4_0", "llama.cpp", True),
    }
    ours, theirs = (result_of(rows[name])["rounds"][0]["phases"]["decode"] for name in ("fp32", "Q4_0"))
    assert ours["cycles"] == theirs["cycles"]
    ratios = np.divide(theirs["turns_ms"], ours["turns_ms"])
    assert ratios.min() <= rows["fp32"]["speedup"] <= ratios.max()
    assert (
        len({(row["threads"], row["cpus"], row["kv_dtype"], row["text_sha256"]) for row in rows.values()})
        == 1
    )
    assert "llama-cpp-python" in rows["Q4_0"]["engine_version"] and rows["Q4_0"]["engine_isa"]
    assert (rows["F32"]["weight_bits"], rows["F32"]["int8_share"], rows["Q4_0"]["int8_share"]) == (32, 0, 1)
    speedups = result_of(rows["Q4_0"])["executed"]["properties"]["flash_attention_speedups"]
    assert rows["Q4_0"]["attention"] == ("flash" if math.prod(speedups.values()) >= 1 else "plain")

    assert rows["F32"]["perplexity"] == pytest.approx(rows["fp32"]["perplexity"], rel=0.002)
    assert rows["F32"]["kl_divergence"] < 1e-4 < rows["Q4_0"]["kl_divergence"]
    tokens = np.array(load_tokenizer(Path("Wide"), False)(Path("text.txt").read_text()).input_ids[:64])
    losses = []
    for window in tokens.reshape(2, 32):
        found = logits(stored("Q4_0"), window)[:-1].astype(float)
        losses += list(np.log(np.exp(found).sum(-1)) - found[np.arange(31), window[1:]])
    assert rows["Q4_0"]["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=0.005)

    table = tiny.cli("report", "results", cwd=both).stdout
    assert table.count("wide: generate") == 1 and "Q4_0 (llama.cpp)" in table
    assert {row["baseline_engine"] for row in ovbench.load_results(baseline="fp32")} == {"genai"}


@pytest.mark.parametrize("schedule", ["turns", "rounds"])
def test_without_a_named_baseline_it_is_held_against_openvinos(both, schedule):
    rows = ovbench.run("models/wide", gguf="Q8_0", engine="openvino", schedule=schedule, **FIXED)
    assert {(row["baseline"], row["baseline_engine"], row["paired"]) for row in rows} == {
        ("fp32", "openvino", True)
    }


def test_it_generates_what_transformers_does_also_after_rewinding(both):
    (row,) = by_name(ovbench.run(stored("F32"), **FIXED | {"batch": 2, "new_tokens": 6})).values()
    expected = tiny.greedy_tokens("Wide", random_prompt(tiny.VOCABULARY, 2, 16), 6)
    assert result_of(row)["rounds"][0]["tokens"] == expected
    assert '"$program" \\\n  -m' in (script := Path(row["script"]).read_text())
    assert "llama-batched-bench" in script and "-npp 16 -ntg 5 -npl 2" in script


def test_cache_types_step_and_what_it_cannot_run(both):
    given = QUICK | {"workload": "step", "kv_dtype": "u8", "flash_attention": "on,off", "batch": "1,300"}
    rows = {(row["attention"], row["batch"]): row for row in ovbench.run(stored("Q8_0"), **given)}
    assert (rows["flash", 1]["status"], rows["flash", 1]["kv_dtype"]) == ("ok", "q8_0")
    assert "needs flash attention" in rows["plain", 1]["reason"]
    assert "at most 256" in rows["flash", 300]["reason"]


def test_the_script_runs_llama_bench_or_says_that_it_does_not(both):
    shutil.copy(stored("Q4_0"), "it's, mine.gguf")
    script = ovbench.run("it's, mine.gguf", **FIXED)[-1]["script"]
    subprocess.run([Path(sysconfig.get_path("scripts")) / "shellcheck", script], check=True)
    Path("echoing").write_text('#!/bin/sh\ntest -f "$2" && echo "$@"\necho "| m | pp16 | 80.00 ± 1.00 |"\n')
    Path("echoing").chmod(0o755)

    def run(**environment):
        return subprocess.run(["bash", script], capture_output=True, text=True, env=os.environ | environment)

    shared = "-m model.gguf -t 1 -ctk f16 -ctv f16 -fa 1 -ngl 0 -dev none -r 3"
    *printed, _, _, prefill, decode = run(LLAMA_BENCH=str(both / "echoing")).stdout.splitlines()
    assert printed[::2] == [f"{shared} -p 16 -n 0", f"{shared} -p 0 -n 3 -d 16"]
    assert re.match("prefill.* 200.00 ms.*stored", prefill) and re.match("decode.* 12.50 ms.*stored", decode)
    if not shutil.which("llama-bench"):
        assert "llama-bench was not found" in (alone := run()).stderr
        assert json.loads(alone.stdout)["phases"]["decode"]["passes"] == 3
    tiny.flip_a_bit("it's, mine.gguf")
    assert "has changed since it was measured" in run().stderr


def test_a_users_files_go_by_their_metadata_and_a_damaged_one_fails_alone(both):
    Path("hub").mkdir()
    rewrite(stored("Q8_0"), "hub/a.gguf", tensors_a_part=8, **{"general.name": "Their Model"})
    rewrite(stored("Q4_0"), "hub/mute.gguf", **{"tokenizer.ggml.model": "none"})
    Path("hub/cut.gguf").write_bytes(stored("Q4_0").read_bytes()[:-5000])
    Path("hub/page.gguf").write_text("<html>Not found</html>")
    shutil.copy("hub/a-00001-of-00003.gguf", "hub/b-00001-of-00003.gguf")
    given = FIXED | SCORING | {"format": "json"}
    done = tiny.cli("run", "hub", "hub/a-00002-of-00003.gguf", "--eval", *flags(given), cwd=both, expect=1)
    rows = json.loads(done.stdout)
    timed = by_name(row for row in rows if row["workload"])
    assert {name: row["status"] for name, row in timed.items()} == {
        "Q8_0": "ok", "Q4_0": "ok", "b": "failed", "cut": "failed", "page": "failed",
    }  # fmt: skip
    assert "b-00002-of-00003.gguf is missing" in timed["b"]["reason"]
    assert "download it again" in timed["cut"]["reason"]
    (scored,) = ovbench.evaluate(stored("Q8_0"), **SCORING)
    split = timed["Q8_0"]
    assert (split["model"], split["weight_bytes"]) == ("their-model", scored["weight_bytes"])
    assert split["perplexity"] == pytest.approx(scored["perplexity"], rel=1e-4)
    assert (split["kl_divergence"], scored["kl_divergence"] > 0) == (None, True)
    assert "has no tokenizer" in by_name(row for row in rows if not row["workload"])["Q4_0"]["reason"]


def test_two_files_of_one_type_get_their_own_names(both):
    shutil.copy(stored("Q4_0"), "theirs.gguf")
    rows = ovbench.run(
        ["models/wide", "theirs.gguf"], engine="llama.cpp", gguf="Q4_0", baseline="theirs", **FIXED
    )
    assert {name: row["baseline"] for name, row in by_name(rows).items()} == {
        "Q4_0": "theirs",
        "theirs": "theirs",
    }


def test_any_damage_to_the_header_is_a_reason_or_harmless(both):
    whole, chance, damaged = stored("Q4_0").read_bytes(), random.Random(0), 0
    for place in [8, 16, 24, *chance.sample(range(700), 9)]:
        Path("x.gguf").write_bytes(whole[:place] + chance.randbytes(8) + whole[place + 8 :])
        file = GgufFile.open(Path("x.gguf"))
        assert file.contents.weight_bytes or "cannot be used" in file.damage
        damaged += bool(file.damage)
    assert damaged >= 3


def test_a_stored_file_that_changed_fails_its_row_until_it_is_made_again(both):
    tiny.flip_a_bit(stored("Q4_0"))
    (row,) = ovbench.run("models/wide", engine="llama.cpp", gguf="Q4_0", **FIXED)
    assert (row["status"], "checksum differs" in row["reason"], "--force" in row["reason"]) == (
        "failed",
        True,
        True,
    )
    shutil.rmtree("models/wide/fp32")
    assert (
        ovbench.run("models/wide", engine="llama.cpp", gguf="Q4_0", force=True, **FIXED)[-1]["status"] == "ok"
    )


def test_without_the_extra_its_rows_are_skipped(both, monkeypatch):
    monkeypatch.setattr("ovbench.artifacts.llama.library.find_spec", lambda name: None)
    shutil.copy(stored("Q4_0"), "theirs.gguf")
    rows = ovbench.run(["models/wide", "theirs.gguf"], gguf="Q6_K", eval=True, **QUICK | SCORING)
    assert {(row["variant"], row["status"]) for row in rows} == {
        ("fp32", "ok"),
        ("Q6_K", "skipped"),
        ("theirs", "skipped"),
    }
    assert all("pip install '.[llama]'" in row["reason"] for row in rows if row["status"] == "skipped")


@pytest.mark.parametrize(
    ("target", "keywords", "cause"),
    [
        ("gone.gguf", {}, "gone.gguf does not exist"),
        (stored("Q4_0"), {"recipe": "int4"}, "is a GGUF file already"),
        (stored("Q4_0"), {"context": 512}, "past the limit"),
        ("Wide", {"engine": "llama.cpp", "recipe": "int4"}, "runs no --recipe"),
        ("Wide", {"gguf": "Q4_0", "baseline": "Q4_1"}, "Unknown baseline"),
    ],
)
def test_bad_input(both, target, keywords, cause):
    with pytest.raises(InputError, match=cause):
        ovbench.run(target, **QUICK | keywords)


@pytest.mark.parametrize(
    ("cpu", "built_with", "unused"),
    [
        ("avx2 fma avx512f avx512bw avx512_vnni", "SSE3 AVX2 FMA", ["AVX512", "AVX512_VNNI"]),
        ("avx2 avx_vnni avx512f avx512_vnni", "AVX2 AVX512 AVX512_VNNI", []),
        ("avx2 avx_vnni", "AVX2", ["AVX_VNNI"]),
        ("asimd asimddp i8mm", "NEON DOTPROD", ["MATMUL_INT8"]),
    ],
)
def test_a_build_that_lacks_this_cpus_instructions_is_named(cpu, built_with, unused):
    assert (
        unused_instructions(built_with.split(), this_machine().model_copy(update={"isa": cpu.split()}))
        == unused
    )


def test_a_sweep_takes_types_and_files_and_resumes(both):
    shutil.copy(stored("Q8_0"), "theirs.gguf")
    Path("sweep.yaml").write_text(
        "models: [Wide, theirs.gguf]\nrecipes: fp32\ngguf: [q5_0, Q4_0]\nbaseline: Q5_0\ninput_lengths: 16\n"
        "output_lengths: 4\nrounds: 1\nseconds: 0\nthreads: 1\nexclude: [{gguf: Q4_0}]\n"
        "delete_variants: true\nevaluations: [{data: text.txt, window: 32, windows: 1}]\n"
    )
    planned = ovbench.sweep("sweep.yaml", dry_run=True)
    assert [row["builds"] for row in planned if row["builds"]] == ["gguf/Q5_0"]
    tiny.cli("sweep", "sweep.yaml", "--script", "all.bash", cwd=both)
    assert "theirs.gguf --recipe fp32 --gguf Q5_0" in Path("all.bash").read_text()
    rows = by_name(ovbench.sweep("sweep.yaml"))
    assert {name: (row["baseline"], row["paired"]) for name, row in rows.items()} == dict.fromkeys(
        ("fp32", "Q5_0", "Q8_0"), ("Q5_0", True)
    )
    assert all(row["perplexity"] for row in ovbench.load_results() if row["phase"] == "quality")
    assert (stored("Q5_0").exists(), stored("Q4_0").exists()) == (False, True)
    assert {row["status"] for row in ovbench.sweep("sweep.yaml", dry_run=True)} == {"ok"}


def test_recommend_weighs_gguf_types_too(both):
    given = {key: value for key, value in QUICK.items() if key not in ("workload", "seconds")} | SCORING
    done = tiny.cli(
        "recommend", "Wide", "--recipe", "fp32", "--gguf", "Q8_0", "--format", "json", *flags(given), cwd=both
    )
    rows = json.loads(done.stdout)
    assert {(row["variant"], row["degraded"]) for row in rows} == {("fp32", False), ("Q8_0", False)}
    assert [row["recommended"] for row in rows] == [True, False]

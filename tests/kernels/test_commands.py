import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from tokenizers import Tokenizer

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.kernels import build
from ovbench.artifacts.variant import Variant
from ovbench.system.child import call_in_child
from tests import tiny
from tests.bench.test_run import QUICK, QUICK_FLAGS, TOOLS, result_of, run_script

SPARSE = "models/tiny/w8a8-sparse70"


def test_a_sparse_variant_gets_both_rows_and_a_script_that_moves(copy, tmp_path):
    stored = (copy.root / SPARSE / "openvino_model.bin").read_bytes()
    scoring = {"eval": True, "data": copy.scoring, "window": 32, "windows": 4}
    rows = ovbench.run(copy.root / SPARSE, results=copy.root / "results", **scoring, **QUICK)
    by_case = {(row["kernel"], row["phase"]): row for row in rows}
    assert len(by_case) == len(rows) == 6
    for phase in ("step", "prefill", "decode"):
        stock, sparse = by_case["stock", phase], by_case["sparse", phase]
        logs = np.subtract(
            *(np.log(result_of(row)["rounds"][0]["phases"][phase]["turns_ms"]) for row in (stock, sparse))
        )
        assert np.log(sparse["speedup"]) == pytest.approx(stats.trim_mean(logs, 0.25 * (len(logs) >= 8)))
        assert sparse["perplexity"] == pytest.approx(stock["perplexity"], rel=0.01)
        assert sparse["perplexity"] != stock["perplexity"]
        assert sparse["weight_bytes"] < stock["weight_bytes"]
        assert sparse["sparse_decompression"] is None
    executed = result_of(sparse)["executed"]
    assert executed["fused_attention"]
    assert sum(share for name, share in executed["linear_kernels"].items() if "ovbench_sparse" in name) > 0.7
    assert (copy.root / SPARSE / "openvino_model.bin").read_bytes() == stored

    script = Path(sparse["script"]).absolute().relative_to(copy.root)
    moved = Path(shutil.move(copy.root, tmp_path / "a b, c"))
    assert "--extension" in (moved / script).read_text()
    subprocess.run([TOOLS / "shellcheck", moved / script], check=True)
    assert run_script(moved / script).returncode == 0


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [({"CXX": "no-such-compiler"}, "apt install g++"), ({"CXX": "false"}, "could not compile")],
)
def test_without_a_compiler_only_the_sparse_row_is_skipped(copy, environment, remedy):
    environment = environment | {"XDG_CACHE_HOME": str(copy.root / "cache")}
    flags = ("--workload", "step", "--rounds", 1, *QUICK_FLAGS)
    stock, sparse = json.loads(tiny.cli("run", SPARSE, *flags, cwd=copy.root, env=environment).stdout)
    assert (stock["status"], sparse["status"]) == ("ok", "skipped")
    assert remedy in sparse["reason"]


def test_a_dense_variant_is_never_passed_off_as_sparse(copy):
    (row,) = ovbench.run(copy.model / "w8a8", kernel="sparse", workload="step", results=copy.root, **QUICK)
    assert row["status"] == "skipped"
    with_export = tiny.cli("export", "models/tiny/w8a8", "--kernel", "sparse", cwd=copy.root, expect=2)
    assert "40% zeros" in with_export.stderr


@pytest.mark.parametrize(
    ("recipe", "kernel", "formats"),
    [
        ("w4a8", "packed", {"int4", "int5", "int8"}),
        ("w4a8-2of4", "sparse", {"2:4", "int8"}),
        ("int8", "packed", {"int8"}),
    ],
)
def test_every_layer_runs_in_its_format_and_a_tied_matrix_is_held_once(tmp_path, recipe, kernel, formats):
    (tmp_path / "tied.yaml").write_text(
        "config: {model_type: llama, hidden_size: 128, intermediate_size: 192, num_hidden_layers: 1,\n"
        "  num_attention_heads: 4, vocab_size: 4096, tie_word_embeddings: true}\n"
    )
    (folder,) = ovbench.compress(tmp_path / "tied.yaml", recipe, out=tmp_path)
    graph_set, tokens = GraphSet.open(Variant.open(folder), kernel, None, tmp_path), tiny.some_tokens()
    assert set(graph_set.our_kernel.packing.formats) == formats
    assert sum(graph_set.our_kernel.packing.formats.values()) == 128 * (4 * 128 + 3 * 192 + 4096)
    assert (
        graph_set.graph("stored").bin.stat().st_size < 1.05 * (folder / "openvino_model.bin").stat().st_size
    )
    expected = tiny.openvino_logits(folder / "openvino_model.xml", tokens, 10)
    tiny.cli("export", folder, "--kernel", kernel, "--last-logits", "--out", "deployed", cwd=tmp_path)
    for xml, first in ((graph_set.graph("stored").xml, 0), (tmp_path / "deployed/openvino_model.xml", 9)):
        found = tiny.openvino_logits(xml, tokens, 10, graph_set.library)
        assert tiny.relative_error(found, expected[:, first:]) < 0.03
    for backend in ("SDPA", "PA"):
        generated = call_in_child(generate_in_genai, tmp_path / "deployed", tokens[:1], backend)
        logits = tiny.openvino_logits(xml, np.array([[*tokens[0], *generated]]), 20, graph_set.library)[
            0, :-1
        ]
        chosen = logits[np.arange(6), generated]
        assert (logits.max(axis=1) - chosen < 0.1 * logits.std()).all()


def generate_in_genai(folder, prompt, backend):
    import openvino as ov
    import openvino_genai as genai

    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16", "ATTENTION_BACKEND": backend}
    pipeline = genai.LLMPipeline(folder, "CPU", extensions=[str(folder / build.LIBRARY_NAME)], **settings)
    return pipeline.generate(ov.Tensor(prompt), max_new_tokens=6, ignore_eos=True, do_sample=False).tokens[0]


def test_a_recipe_for_our_kernel_gets_its_row_unasked_in_runs_and_sweeps(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    monkeypatch.setenv("OVBENCH_SPARSE_PATH", "plain")
    tiny.make_checkpoint(Path("Even"), "llama", config={"hidden_size": 192, "intermediate_size": 128})
    (folder,) = copy.compress("w4a8", "Even")
    scoring = {"eval": True, "data": copy.scoring, "window": 32, "windows": 4, "reference": False}
    stock, packed = ovbench.run(folder, workload="step", **scoring, **QUICK)
    assert [(row["kernel"], row["kernel_path"]) for row in (stock, packed)] == [
        ("stock", None),
        ("packed", "plain"),
    ]
    assert (packed["int8_share"], packed["paired"], "as int4" in packed["notes"]) == (1, True, True)
    assert packed["perplexity"] == pytest.approx(stock["perplexity"], rel=0.005)
    Path("sweep.yaml").write_text("models: tiny-llama\nrecipes: [w4a8, int4, nf4]\nworkloads: step\n")
    planned = [(row["variant"], row["kernel"]) for row in ovbench.sweep("sweep.yaml", dry_run=True)]
    assert planned == [("w4a8", "stock"), ("w4a8", "packed"), ("int4", "stock"), ("nf4", "stock")]
    Path("sweep.yaml").write_text("models: tiny-llama\nrecipes: [int4, nf4]\nkernels: [packed, sparse]\n")
    statuses = [row["status"] for row in ovbench.sweep("sweep.yaml", dry_run=True)]
    assert statuses == ["planned", "skipped", "skipped", "skipped"]


def test_weights_without_a_format_are_never_passed_off_as_packed(copy):
    (folder,) = copy.compress("int4", overrides={"quantize.group_size": 8})
    rows = ovbench.run(
        [copy.model / "fp32", folder], kernel="packed", workload="step", results=copy.root, **QUICK
    )
    assert {row["status"] for row in rows} == {"skipped"}
    assert "needs int4 or int8" in rows[0]["reason"] and "multiples of 32" in rows[1]["reason"]


def test_another_compiler_gets_its_own_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "build_extension", lambda compiler, library: library.write_text(str(compiler)))
    for compiler in ("g++", "g++ -g", "g++"):
        monkeypatch.setenv("CXX", compiler)
        assert build.kernel_library().read_text() == str(compiler.split())


def test_damaged_packed_weights_are_packed_again_or_without_checksums_fail_the_row(copy, capfd):
    graph = GraphSet.open(Variant.open(copy.root / SPARSE), "sparse", None, copy.root).graph("stored")
    packed = next(stored for name, stored in graph.constants.items() if name.endswith("/packed"))
    content = bytearray(graph.bin.read_bytes())
    content[packed.offset + packed.size // 2] ^= 16
    settings = {"kernel": "sparse", "workload": "step", "results": copy.root / "results"} | QUICK
    graph.bin.write_bytes(content)
    assert ovbench.run(copy.root / SPARSE, **settings)[0]["status"] == "ok"
    assert "packed again" in capfd.readouterr().err and graph.bin.read_bytes() != content
    tiny.edit(graph.bin.with_name("packed.index"), '"checksums"', '"unknown"')
    graph.bin.write_bytes(content)
    (row,) = ovbench.run(copy.root / SPARSE, **settings)
    assert row["status"] == "failed"
    assert "damaged" in row["reason"]
    graph.bin.write_bytes(content[:1000])
    assert ovbench.run(copy.root / SPARSE, **settings)[0]["status"] == "ok"


def test_the_documented_lines_generate_from_an_export_without_ovbench(copy):
    tiny.cli("export", SPARSE, "--kernel", "sparse", "--last-logits", "--out", "deployed", cwd=copy.root)
    variant = shutil.move(copy.root / SPARSE, copy.root / "moved")
    page = (Path(__file__).parents[2] / "docs/kernel.md").read_text()
    lines = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    program = f"import sys; sys.modules['ovbench'] = None\n{lines}print(list(map(int, tokens)))"
    done = subprocess.run([sys.executable, "-c", program], cwd=copy.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The capital of France is")
    tokens = np.array([json.loads(done.stdout.splitlines()[-1])])
    prompt = len(Tokenizer.from_file(f"{variant}/tokenizer.json").encode("The capital of France is").ids)
    logits = tiny.openvino_logits(f"{variant}/openvino_model.xml", tokens, prompt)[0, prompt - 1 : -1]
    # OpenVINO's own kernel rounds otherwise, so each token is its choice or next to that.
    ranks = (logits > np.take_along_axis(logits, tokens[:, prompt:].T, axis=1)).sum(axis=1)
    assert (len(ranks) >= 16, ranks.max() <= 3, ranks.mean() < 0.5) == (True, True, True), ranks

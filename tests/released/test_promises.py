"""What a released ovbench stored still opens, and its interface still works. See tools/released_study.py."""

import json
import re
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

import ovbench
from ovbench.artifacts.export_check import answers_of
from ovbench.artifacts.kernels.build import kernel_library
from ovbench.artifacts.programs import deployment_of
from ovbench.compression.recipe.loading import load_recipes
from ovbench.compression.recipe.schema import Recipe
from ovbench.results.fields import FIELDS
from ovbench.sweeping.running import open_sweep
from ovbench.system.child import call_in_child
from tests import tiny
from tests.bench.test_run import TOOLS, run_script

BUDGET = {"calibration.samples": 4, "calibration.length": 32, "quantize.max_activation_error": 0.2}


def only(commit):
    return pytest.mark.parametrize("study", [commit], indirect=True)


@pytest.fixture(params=sorted(path.name[:7] for path in Path(__file__).parent.glob("*.tar.xz")))
def study(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stored(name):
    return json.loads(Path(name).read_text())


def state(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*/*/[!.]*") if path.is_file()}


def test_its_rows_read_the_same(study):
    then, now = stored("rows.json"), ovbench.load_results("results")
    assert len(now) == len(then) > 30
    for old, new in zip(then, now, strict=True):
        old["samples"] = None  # They quote the user's text.
        if old["kv_dtype"] == "u8":  # That score was taken without this cache.
            assert new["perplexity"] is None
            old = {key: value for key, value in old.items() if new[key] is not None}
        if old["phase"] == "decode" and "mean_tokens_per_s" not in old:  # It was the mean.
            assert new["tokens_per_s"] == pytest.approx(1000 * old["batch"] / old["latency_ms"])
            old["mean_tokens_per_s"] = old.pop("tokens_per_s")
        assert {key: new[key] for key in old} == {
            key: pytest.approx(value) if isinstance(value, float) else value for key, value in old.items()
        }
        assert all(isinstance(value, FIELDS[key].type | None) for key, value in new.items()), new


def test_nothing_is_built_again(study):
    before = state("models")
    ovbench.compress("Tiny", "fp32,w8a8,w8a8-sparse70", calibration="calibration.txt", set=BUDGET)
    ovbench.compress("toy", "w8a8,w8a8-dynamic,bf16,int8,keep,fp16,mine.yaml")
    ovbench.compress("toy", "nf4", set={"quantize.group_size": 32})
    assert state("models") == before


@pytest.mark.parametrize("file", ["sweep.yaml", "scores.yaml", "xft.txt"])
def test_nothing_is_planned_again(study, file):
    rows = ovbench.sweep(file, dry_run=True)
    assert "ok" in {row["status"] for row in rows} <= {"ok", "skipped"}
    assert re.search(r" 0 to run", tiny.cli("sweep", file, cwd=study).stderr)


@only("61c9368")
def test_its_sweep_goes_on_with_the_defaults_that_it_began_with(study, monkeypatch):
    monkeypatch.setenv("OVBENCH_AUTO_PRECISION", "bf16")
    (lost, *_) = (row for row in ovbench.sweep("sweep.yaml") if row["phase"] == "decode")
    Path(lost["result"]).unlink()
    rows = [row for row in ovbench.sweep("sweep.yaml") if row["status"] == "ok" and row["engine"] != "torch"]
    assert {(row["schedule"], row["inference_precision"]) for row in rows} == {("rounds", "f32")}
    assert " 0 to run" in tiny.cli("sweep", "sweep.yaml", cwd=study).stderr
    afresh = open_sweep("sweep.yaml", results="elsewhere")[0]
    assert "auto" in {entry.planned.case.inference_precision for entry in afresh.entries}


def test_its_variants_run_on_either_kernel_as_they_were_packed(study):
    packed = Path("models/tiny/w8a8-sparse70/graphs/sparse/stored.xml")
    before = packed.stat().st_mtime_ns
    given = {"recipe": "fp32,w8a8,w8a8-sparse70", "data": "scoring.txt", "window": 16, "windows": 2}
    rows = ovbench.evaluate("models/tiny", reference=False, **given)
    then = {
        (row["variant"], row["kernel"]): row["perplexity"]
        for row in stored("rows.json")
        if row["text"] == "scoring.txt" and row["engine"] != "llama.cpp"
    }
    assert {(row["variant"], row["kernel"]): row["perplexity"] for row in rows} == pytest.approx(
        then, rel=0.01
    )
    assert packed.stat().st_mtime_ns == before


def test_its_packed_export_gives_the_variants_logits(study):
    tokens, library = tiny.some_tokens(), str(kernel_library())
    exported = tiny.openvino_logits("export/openvino_model.xml", tokens, 10, library)
    variant = tiny.openvino_logits("models/tiny/w8a8-sparse70/openvino_model.xml", tokens, 10)
    assert tiny.relative_error(exported, variant) < 0.1  # The two kernels round activations differently.
    packed = tiny.openvino_logits("models/tiny/w8a8-sparse70/graphs/sparse/stored.xml", tokens, 10, library)
    assert tiny.relative_error(exported, packed) < 0.01


@only("a323788")
def test_its_export_is_served_with_the_settings_of_its_program(study):
    deployment = deployment_of(study / "export-packed")
    assert deployment.properties == {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "f16"}
    deployment = replace(deployment, library=str(kernel_library()))  # The archive holds no library.
    Path("export-packed/serving.json").write_text(json.dumps(vars(deployment)))
    prompt = tiny.some_tokens(1)
    (answer,) = call_in_child(answers_of, study / "export-packed/serve.py", prompt.tolist())
    logits = tiny.openvino_logits("export-packed/openvino_model.xml", prompt, 10, deployment.library)
    assert answer.tokens[0] == logits[0, -1].argmax()


def test_its_benchmark_app_script_runs(study):
    script = next(study.glob("results/**/benchmarkapp_w8a8_generate*.bash"))
    done = run_script(script, PYTHON=sys.executable, BENCHMARK_APP=str(TOOLS / "benchmark_app"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Median: +[\d.]+", done.stdout)


@only("a323788")
@pytest.mark.slow
def test_its_samples_stay_out_of_reports_and_exports(study):
    assert "zebra" in "".join(path.read_text() for path in study.glob("results/*/tiny/quality_chatty*.json"))
    (then,) = (row for row in stored("rows.json") if (row["variant"], row["kernel"]) == ("chatty", "packed"))
    Path("export-packed/mine.py").write_text("mine")
    folder = ovbench.export("models/tiny/chatty", kernel="packed", out="export-packed", force=True)
    readme = (folder / "README.md").read_text()
    assert f"{then['perplexity']:.0f}" in readme and (folder / "mine.py").read_text() == "mine"
    assert "zebra" not in readme + ovbench.report(format="html") + ovbench.report(format="json")


@only("a323788")
@pytest.mark.llama
def test_its_chats_and_gguf_files_are_known_again(study):
    files = {path: path.stat().st_mtime_ns for path in Path("models").rglob("*") if path.is_file()}
    ovbench.compress("Tiny", "w8a8", name="chatty", calibration="chats.jsonl", set=BUDGET)
    assert {row["status"] for row in ovbench.sweep("serving.yaml", dry_run=True)} == {"ok"}
    given = {"recipe": "fp32", "gguf": "Q8_0,Q4_0", "data": "scoring.txt", "window": 16, "windows": 2}
    then = {row["variant"]: row["perplexity"] for row in stored("rows.json") if row["engine"] == "llama.cpp"}
    _, *rows = ovbench.evaluate("Tiny", imatrix="off", **given)
    assert {row["variant"]: row["perplexity"] for row in rows} == pytest.approx(then, rel=0.01)
    assert [row["imatrix"] for row in ovbench.evaluate("Tiny", **given)] == [None, False, True]
    assert {path: path.stat().st_mtime_ns for path in files} == files


@only("a323788")
def test_its_serving_script_runs(study):
    done = run_script(next(study.glob("results/sweep-serving/**/*.bash")), PYTHON=sys.executable)
    assert done.returncode == 0 and json.loads(done.stdout)["failed_requests"] == 0


def test_its_recipes_keep_their_settings(study):
    """The changelog says that w4a8 is another recipe now. A file with its old settings still gives those."""
    recipes = stored("interface.json")["recipes"]
    if old := recipes.pop("w4a8", None):
        assert Recipe.model_validate(old).settings() == old
    assert {named.name: named.recipe.settings() for named in load_recipes(list(recipes))} == recipes

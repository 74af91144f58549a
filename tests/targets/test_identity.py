"""Whatever changes a result is part of what identifies it. A name identifies nothing."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import ovbench
from tests import tiny
from tests.chats import SCORING, TEMPLATE, TIMING, flags

TEXT = SCORING | {"data": "text.txt", "reference": False}
GENERATE = TIMING | {"workload": "generate", "engine": "openvino"}


def weights_stamp(variant):
    return Path("models/m", variant, "openvino_model.bin").stat().st_mtime_ns


def test_a_new_template_and_new_generation_settings_ship_without_a_rebuild(chat_model):
    (old,) = ovbench.evaluate("models/m/int8", **TEXT | {"data": "chats.jsonl"})
    before = weights_stamp("int8")
    tiny.edit("m/chat_template.jinja", "{{ m.role }}:", "[{{ m.role }}]")
    tiny.edit("m/generation_config.json", '"eos_token_id": 0', '"eos_token_id": [0, 7]')
    ovbench.compress("m", "int8")
    folder = ovbench.export("models/m/int8")
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (
            (folder / name).read_text()
            == Path("m", name).read_text()
            == Path("models/m/fp32", name).read_text()
        )
    assert weights_stamp("int8") == before and old["chat"]
    assert "Its quality was not measured" in (folder / "README.md").read_text()


@pytest.mark.slow
def test_only_weights_that_depend_on_the_template_are_fitted_again(chat_model):
    Path("m/chat_template.jinja").unlink()
    settings = json.loads(Path("m/tokenizer_config.json").read_text())
    small = {"calibration.samples": 2, "calibration.length": 64, "quantize.max_activation_error": 0.2}

    def build(template, text, name):
        Path("m/tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
        ovbench.compress("m", "w8a8", calibration=text, set=small, name=name)
        return weights_stamp(name)

    on_text, changed = build(TEMPLATE, "text.txt", "on-text"), TEMPLATE.replace(": ", "> ")
    build(TEMPLATE, "chats.jsonl", "on-chats")
    assert build(changed, "text.txt", "on-text") == on_text
    assert json.loads(Path("models/m/on-text/tokenizer_config.json").read_text())["chat_template"] == changed
    with pytest.raises(ovbench.InputError, match=r"another tokenizer_config\.json.*--force"):
        build(changed, "chats.jsonl", "on-chats")
    (row,) = ovbench.evaluate("models/m/on-text", **TEXT | {"reference": True})
    assert row["kl_divergence"] is not None


@pytest.mark.slow
def test_models_of_one_name_keep_their_own_rows_and_baselines(chat_model):
    for parent in ("run1", "run2"):
        shutil.copytree("m", f"{parent}/final")
    weights = load_file("m/model.safetensors")
    weights["model.norm.weight"] *= 2
    save_file(weights, "run2/final/model.safetensors")
    rows = ovbench.evaluate(["run1/final", "run2/final"], recipe="int8", force=True, **TEXT)
    assert [row["model"] for row in rows] == ["run1-final", "run2-final"]
    again = ovbench.evaluate(["run2/final", "run1/final"], recipe="int8", **TEXT)
    assert [row["perplexity"] for row in again[::-1]] == [row["perplexity"] for row in rows]
    assert rows[0]["perplexity"] != rows[1]["perplexity"]

    tiny.make_checkpoint(Path("other/m"), "llama")
    ovbench.compress("other/m", "fp32,int8", out="big")
    rows = [row for row in ovbench.run(["big/m", "models/m"], **GENERATE) if row["phase"] == "decode"]
    assert [(row["model"], row["variant"]) for row in rows] == [
        (model, variant) for model in ("big/m", "models/m") for variant in ("fp32", "int8")
    ]
    assert [row["speedup"] == 1 for row in rows] == [True, False] * 2
    alone = ovbench.load_results([row["result"] for row in rows[2:]])
    assert rows[3]["speedup"] == alone[-1]["speedup"] and alone[-1]["model"] == "m"


def test_all_the_weights_of_a_folder_made_elsewhere_count(chat_model):
    ignored = shutil.ignore_patterns("ovbench.json", "graphs")
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    tiny.make_checkpoint(Path("wide"), "llama", config=sizes)
    shutil.copytree(ovbench.compress("wide", "int8")[0], "theirs/int8", ignore=ignored)
    (timed,) = ovbench.run("theirs/int8", workload="step", **TIMING)
    (before,) = ovbench.evaluate("theirs/int8", kernel="packed", **TEXT)
    with Path("theirs/int8/openvino_model.bin").open("r+b") as weights:
        assert weights.seek(0, 2) > 4_000_000
        weights.seek(1_500_000)
        weights.write(bytes(100_000))
    after, stock = (
        ovbench.evaluate("theirs/int8", kernel=kernel, **TEXT)[0] for kernel in ("packed", "stock")
    )
    assert abs(after["perplexity"] - stock["perplexity"]) < abs(before["perplexity"] - stock["perplexity"])
    assert "has changed since" in subprocess.run([timed["script"]], capture_output=True, text=True).stderr


def test_the_gate_judges_the_last_run_of_a_case(chat_model):
    def run(results, *more, expect=0):
        tiny.cli(
            "run",
            "models/m/fp32",
            *flags(GENERATE),
            "--results",
            results,
            *more,
            cwd=chat_model,
            expect=expect,
        )

    run("old")
    shutil.copytree("old", "new")
    run("new", "--time-limit", "0.01", expect=1)
    assert "failed in NEW" in tiny.cli("compare", "old", "new", cwd=chat_model, expect=1).stdout
    run("new")
    tiny.cli("compare", "old", "new", "--fail-slower", "9000%", cwd=chat_model)


@pytest.mark.slow
def test_a_quantized_cache_has_a_score_of_its_own_and_an_export_takes_it_only_by_name(chat_model):
    rows = ovbench.run(
        "models/m/fp32", kv_dtype="f16,u8,u4", eval=True, data="text.txt", **SCORING, **GENERATE
    )
    scores = {row["kv_dtype"]: row for row in rows if row["phase"] == "decode"}
    assert (
        scores["f16"]["kl_divergence"] < 1e-7 < scores["u8"]["kl_divergence"] < scores["u4"]["kl_divergence"]
    )
    unscored = ovbench.run("models/m/int8", kv_dtype="u8", **GENERATE)
    ovbench.evaluate("models/m/int8", **TEXT)
    assert {row["perplexity"] for row in ovbench.load_results() if row["run"] == unscored[0]["run"]} == {None}
    for named, cache in ((None, "f16"), ("u8", "u8")):
        folder = ovbench.export("models/m/fp32", kv_dtype=named, force=True)
        assert f'"KV_CACHE_PRECISION": "{cache}"' in (folder / "generate.py").read_text()
        assert f"KV {cache}" in (folder / "README.md").read_text()

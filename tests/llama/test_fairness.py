"""llama.cpp gets what its users give it, and its memory is counted as OpenVINO's is."""

import functools
import json
import mmap
import os
from pathlib import Path

import gguf
import pytest
import torch

import ovbench
from ovbench.system.child import call_in_child
from tests import tiny
from tests.llama.parts import QUICK, SCORING, stored

pytestmark = pytest.mark.llama


def with_loud_inputs(model):
    for layer in model.model.layers:
        layer.input_layernorm.weight[::16] *= 8
        layer.post_attention_layernorm.weight[::16] *= 8


def test_the_matrix_is_the_mean_square_of_each_input(both):
    from transformers import AutoModelForCausalLM

    from ovbench.compression.to_gguf.importance import importance_matrix
    from ovbench.models.meta_model import MetaModel, open_weights
    from ovbench.models.source import resolve_source
    from ovbench.text.corpus import load_text

    meta = MetaModel(resolve_source("Wide"), False)
    meta.attach(open_weights(meta))
    Path("short.txt").write_text(text := tiny.prose(3, 200))
    found, expected = importance_matrix(meta, load_text("short.txt", "calibration"), False), {}
    tokens, model = tiny.tokenizer_of("Wide")(text).input_ids, AutoModelForCausalLM.from_pretrained("Wide")
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, x, name=name: expected.update({name: x[0].square().mean((0, 1))})
            )
    with torch.no_grad():
        model(torch.tensor(tokens[: len(tokens) // tiny.LIMIT * tiny.LIMIT]).view(-1, tiny.LIMIT))
    assert found.keys() == expected.keys() and len(found) == 14
    assert all(tiny.relative_error(found[name], expected[name].numpy()) < 1e-4 for name in found)


def test_it_is_used_by_default_and_a_file_without_it_is_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    tiny.make_checkpoint(Path("Wide"), "llama", with_loud_inputs, sizes)
    for seed, name in enumerate(("text.txt", "calibration.txt", "other.txt")):
        Path(name).write_text(tiny.prose(seed, 900))
    given = SCORING | {
        "engine": "openvino",
        "windows": 8,
        "calibration": "calibration.txt",
        "gguf": "Q4_0",
        "recipe": "fp32",
    }
    plain, weighted = (ovbench.evaluate("Wide", **given, **more)[-1] for more in ({"imatrix": "off"}, {}))
    assert (plain["imatrix"], weighted["imatrix"]) == (False, True) and "calibration.txt" in weighted["notes"]
    assert weighted["kl_divergence"] < 0.8 * plain["kl_divergence"]
    records = [json.loads(path.read_text()) for path in sorted(Path("models/wide/gguf").glob("*/gguf.json"))]
    assert len({record["fingerprint"] for record in records}) == 2
    with pytest.raises(ovbench.InputError, match="importance matrix from other text"):
        ovbench.compress("Wide", gguf="Q4_0", calibration="other.txt")


def test_a_file_follows_its_sources_template(both):
    Path("Wide/chat_template.jinja").write_text("{{ messages }}")
    (file,) = ovbench.compress("Wide", gguf="Q8_0")
    assert gguf.GGUFReader(file).get_field("tokenizer.chat_template").contents() == "{{ messages }}"


def test_a_file_that_cannot_be_deployed_is_not_recommended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.make_checkpoint(Path("m"), "gpt2")
    tiny.edit("m/tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Lowercase"}')
    Path("text.txt").write_text(tiny.prose(2))
    timing = {key: value for key, value in QUICK.items() if key != "workload"}
    decision = ovbench.recommend("m", recipe="fp32", gguf="Q8_0", objective="memory", **timing, **SCORING)
    assert decision.rows[0]["variant"] == "Q8_0" and decision.best["variant"] == "fp32"
    assert "Q8_0 (llama.cpp) cannot be deployed, as its file has no tokenizer." in decision.sentences
    assert all(row["kl_divergence"] is not None for row in decision.rows)  # GPT-2 has a reference too.


@pytest.mark.exhaustive
def test_capacity_is_held_against_llama_cpps_and_a_skipped_variant_gets_its_true_cause(both):
    load = {
        "requests": 2,
        "batched_tokens": 2,
        "slo": "ttft=99s",
        "context": 16,
        "new_tokens": 4,
        "seconds": 0,
    }
    decide = functools.partial(
        ovbench.recommend, "Wide", recipe="fp32", gguf="Q8_0", threads=1, **load, **SCORING
    )
    assert {(row["engine"], row["capacity"]) for row in decide().rows} == {("genai", 2), ("llama.cpp", 2)}
    said = " ".join(decide(kv_dtype="u8", flash_attention="off").sentences)
    assert (
        "past the budget" not in said
        and "Q8_0 (llama.cpp, q8_0 cache) was skipped: llama.cpp needs flash" in said
    )


def keeps_whole_window_cache(path):
    from ovbench.artifacts.llama.library import llama, load_model
    from ovbench.engines.llama_cpp import generator

    model, start, asked = load_model(path), llama().llama_init_from_model, []
    llama().llama_init_from_model = lambda model, settings: (
        asked.append(settings.swa_full) or start(model, settings)
    )
    generator.LlamaGenerator(model, generator.Shape(1, 32, 1))
    return asked


def test_a_sliding_window_has_the_cache_of_llama_cpps_own_programs(both):
    assert call_in_child(keeps_whole_window_cache, stored("Q8_0").absolute()) == [False]


def test_qwen3_with_biases_is_refused(tmp_path):
    tiny.make_checkpoint(tmp_path / "m", "qwen3", config={"attention_bias": True})
    with pytest.raises(ovbench.InputError, match="biases in Qwen3's attention"):
        ovbench.compress(tmp_path / "m", gguf="F16", out=tmp_path)


def idle_of_a_file(path, reads_all):
    """A pass reads 16 MiB, and one byte in each 2 MiB of the rest. The last 8 MiB are read only once."""
    from ovbench.system import memory

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:

        def run():
            return mapped[: 16 << 20 : 4096], mapped[:: 2 << 20]

        assert not any(mapped[::4096])
        memory.watch_reads(os.getpid())
        mmap.mmap(-1, 1 << 20).write(bytes(1 << 20))  # Unmapping it empties the TLB.
        run()
        assert not any(mapped[56 << 20 :: 4096])
        return memory.idle_mb(run, reads_all)


@pytest.mark.parametrize("piece", [4096, 64 << 20])
def test_mapped_weights_count_only_while_they_are_read(tmp_path, piece):
    """A file that is written at once is cached in huge pages, where the file system has them."""
    with (path := tmp_path / "model.gguf").open("wb", buffering=0) as file:
        file.writelines(bytes(piece) for _ in range((64 << 20) // piece))
    assert call_in_child(idle_of_a_file, path, True) == pytest.approx(48 * 2**20 / 1e6, abs=1)
    if piece == 4096:  # As for a mixture of experts.
        assert call_in_child(idle_of_a_file, path, False) == pytest.approx(40 * 2**20 / 1e6, abs=1)

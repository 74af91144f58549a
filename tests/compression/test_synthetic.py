import json
import re
import shlex
import subprocess
from collections import Counter
from unittest import mock

import numpy as np
import openvino as ov
import pytest
import torch

import ovbench
from ovbench import InputError
from ovbench.artifacts.audit import read_codes
from ovbench.artifacts.variant import Variant
from ovbench.models.architecture import instantiate
from ovbench.models.cards import builtin_cards
from ovbench.models.sizes import Sizes
from ovbench.models.source import resolve_source
from tests import tiny
from tests.bench.test_run import QUICK, QUICK_FLAGS, TOOLS

# Parameters of the published checkpoints.
PUBLISHED = {
    "llama-3.1-8b": 8_030_261_248, "qwen3-8b": 8_190_735_360, "qwen3-30b-a3b": 30_532_122_624,
    "gemma-3-4b": 3_880_263_168, "phi-4-mini": 3_836_021_760,
    "mpt-7b": 6_649_286_656, "llama-2-7b": 6_738_415_616, "llama-2-13b": 13_015_864_320,
    "qwen2-0_5b": 494_032_768, "qwen2.5-0.5b": 494_032_768, "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-3b": 3_085_938_688, "qwen2.5-7b": 7_615_616_512, "gemma-2b": 2_506_172_416,
    "gemma-7b": 8_537_680_896, "chatglm3-6b": 6_243_584_000, "baichuan2-7b": 7_505_973_248,
    "baichuan2-13b": 13_896_668_160, "qwen-1_8b": 1_836_828_672, "qwen-7b": 7_721_324_544,
    "qwen-14b": 14_167_290_880,
}  # fmt: skip
# Billions, of the text models.
ROUNDED = {
    "granite-4.0-micro": 3.4, "granite-4.0-h-micro": 3.19, "granite-4.0-h-tiny": 6.94, "ministral-3-3b": 3.4,
    "ministral-3-8b": 8.4, "mistral-small-3-24b": 23.6, "qwen3.5-0.8b": 0.75, "qwen3.5-2b": 1.88,
    "qwen3.5-4b": 4.2, "qwen3.5-9b": 9.0, "gemma-4-e2b": 4.63, "gemma-4-e4b": 7.5,
}  # fmt: skip
CARD = """
stand_in_for: Something-1B
float_activations: [down_proj]
variants: [w8a8, w8a8-sparse70]
config: {model_type: llama, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 12, vocab_size: 384,
  num_attention_heads: 4, rms_norm_eps: 1e-5, tie_word_embeddings: False}
"""


@pytest.mark.parametrize("name", sorted(builtin_cards().keys() - {"smollm2-135m", "tiny-llama"}))
def test_a_card_has_the_published_number_of_parameters(name):
    source = resolve_source(name)
    with torch.device("meta"):
        model = instantiate(None, source.config, name, False)
    model.tie_weights()
    sizes = Sizes.of(source.config)
    published = PUBLISHED.get(name) or pytest.approx(1e9 * ROUNDED[name], rel=0.012)
    assert sizes.weights == pytest.approx(model.num_parameters(), rel=5e-3)
    # A stand-in lacks only the biases of the original's attention.
    assert model.num_parameters() == (
        pytest.approx(published, rel=1e-4) if source.stand_in_for else published
    )


@pytest.mark.slow
def test_synthetic_and_real_weights_give_the_same_operations_types_and_kernels(built, tmp_path):
    everywhere = {"quantize.max_activation_error": 1}
    pairs = [
        built.compress("w8a8,w8a8-sparse70", overrides=everywhere, out=tmp_path / str(flag), synthetic=flag)
        for flag in (False, True)
    ]

    def structure(xml):
        model = ov.Core().read_model(xml)
        executed = ov.Core().compile_model(model, "CPU").get_runtime_model()
        return (
            Counter(
                (node.get_type_name(), str(node.output(0).element_type), str(node.output(0).partial_shape))
                for node in model.get_ops()
            ),
            Counter(
                tuple(node.rt_info[key].value for key in ("layerType", "primitiveType", "runtimePrecision"))
                for node in executed.get_ops()
            ),
        )

    for real, synthetic in zip(*pairs, strict=True):
        for graph in ("openvino_model.xml", "graphs/stateful.xml", "graphs/stateful-convolution.xml"):
            assert structure(real / graph) == structure(synthetic / graph)
    assert Variant.open(synthetic).synthetic
    assert Variant.open(synthetic).audit.sparsity == pytest.approx(
        Variant.open(real).audit.sparsity, abs=0.01
    )


@pytest.fixture(scope="module")
def carded(tmp_path_factory):
    root = tmp_path_factory.mktemp("carded")
    (root / "models/deep").mkdir(parents=True)
    (root / "models/deep/model.yaml").write_text(CARD)
    with mock.patch(
        "ovbench.models.hub.fetch_description", side_effect=AssertionError("A card needs no Hub.")
    ):
        tiny.cli("compress", "deep", "--recipe", "w8a8-sparse70", cwd=root)
    flags = ("--workload", "step", "--rounds", 1, *QUICK_FLAGS)
    return root, json.loads(tiny.cli("run", "models/deep", *flags, cwd=root).stdout)


def test_run_builds_the_cards_missing_variants_and_marks_every_row(carded):
    root, rows = carded
    assert [(row["variant"], row["kernel"]) for row in rows] == [
        ("w8a8", "stock"), ("w8a8-sparse70", "stock"), ("w8a8-sparse70", "sparse"),
    ]  # fmt: skip
    assert all(row["synthetic"] and "stand-in" in row["notes"] and row["status"] == "ok" for row in rows)
    block, head = 64 * (4 * 64 + 3 * 128), 64 * 384
    assert rows[0]["int8_share"] == pytest.approx(1 - 12 * 64 * 128 / (12 * block + head))
    assert "deep (synthetic weights)" in tiny.cli("report", cwd=root).stdout
    assert "synthetic" in tiny.cli("eval", "models/deep", cwd=root, expect=2).stderr


def test_weights_are_seeded_differ_by_layer_and_keep_activations_normal(carded, tmp_path):
    whole = Variant.open(carded[0] / "models/deep/w8a8-sparse70")
    (folder,) = ovbench.compress(
        carded[0] / "models/deep", "w8a8-sparse70", out=tmp_path, set=["model.layers=2"]
    )
    cut = Variant.open(folder)
    assert (cut.model, cut.config["num_hidden_layers"], len(cut.ir.cache)) == ("deep-2layers", 2, 4)
    first, second, again = (
        read_codes(variant.ir, f"model.layers.{layer}.mlp.down_proj.weight")
        for variant, layer in ((whole, 0), (whole, 1), (cut, 1))
    )
    np.testing.assert_array_equal(second, again)
    assert ((first == 0) != (second == 0)).mean() > 0.3
    assert 0.3 < tiny.openvino_logits(whole.ir.xml, tiny.some_tokens(), prompt=14).std() < 3


def test_a_real_model_cut_down_computes_its_first_layers(built, tmp_path):
    from transformers import AutoModelForCausalLM

    settings = {"recipe": "fp32", "out": tmp_path, "results": tmp_path, "workload": "step"} | QUICK
    (row,) = ovbench.run(built.checkpoint, set={"model.layers": 1}, **settings)
    assert (row["model"], row["synthetic"]) == ("tiny-1layers", False)
    tokens = tiny.some_tokens()
    expected = AutoModelForCausalLM.from_pretrained(built.checkpoint, num_hidden_layers=1)(
        torch.tensor(tokens)
    )
    actual = tiny.openvino_logits(tmp_path / "tiny-1layers/fp32/openvino_model.xml", tokens, prompt=14)
    assert tiny.relative_error(actual, expected.logits.detach().numpy()) < 1e-4


@pytest.mark.parametrize(
    ("card", "override", "message"),
    [
        ("description: nothing", [], "names no model"),
        (CARD, ["model.layers=13"], "has only 12"),
        (CARD, ["model.layers=none"], "whole number"),
        (CARD.replace("down_proj", "dwn_proj"), [], "no layer matches 'dwn_proj'"),
        (CARD.replace("hidden_size", "hiden_size"), [], "Did you mean 'hidden_size'"),
        (CARD.replace("hidden_size: 64", "hidden_size: wide"), [], "hidden_size"),
    ],
)
def test_a_bad_card_is_explained(tmp_path, card, override, message):
    (tmp_path / "mine.yaml").write_text(card)
    with pytest.raises(InputError, match=message):
        ovbench.compress(tmp_path / "mine.yaml", "w8a8", out=tmp_path, set=override)


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs the published command")
@pytest.mark.exhaustive
def test_the_published_mpt_command_runs_with_only_its_model_path_changed(tmp_path):
    """On MPT-7B's cache, one layer deep: benchmark_app ignores the shapes of the other layers."""
    samples = tiny.SHARED / "samples"
    published = shlex.split((samples / "benchmarkapp_w8a8_sparse70.bash").read_text())
    done = tiny.cli("compress", "--recipe", "w8a8-sparse70", "--set", "model.layers=1", cwd=tmp_path)
    assert "using the mpt-7b card" in done.stderr
    folder = tmp_path / done.stdout.strip()
    ours = set(re.findall(r"[\w.]+\[[\d,]+\]", tiny.cli("shapes", folder, cwd=tmp_path).stdout))
    theirs = re.findall(r"[\w.]+\[[\d,]+\]", published[published.index("-data_shape") + 1])
    assert ours == {entry for entry in theirs if not re.match(r"past_key_values\.[1-9]", entry)}
    published[2], published[published.index("-t") + 1] = folder / "openvino_model.xml", "1"
    run = subprocess.run([TOOLS / published[0], *published[1:]], cwd=samples, capture_output=True, text=True)
    assert "Throughput" in run.stdout

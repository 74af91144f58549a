"""With OVBENCH_TEST_EVERY_RECIPE=1, each architecture is built with every recipe."""

import json
import os
import re

import numpy as np
import pytest
import torch

import ovbench
from ovbench.artifacts.graph_set import GraphSet, usual_kernel
from ovbench.artifacts.variant import Variant
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.sizes import Sizes
from ovbench.models.slots import sum_over_inputs
from ovbench.models.source import resolve_source
from ovbench.system.files import builtin_folder
from tests import tiny

pytestmark = pytest.mark.slow

EVERY = [path.stem for path in builtin_folder("recipes").glob("*.yaml") if path.stem != "fp32"]
USUAL = {"qwen3_moe": ["w4a8", "w8a8-sparse70"], "gpt_oss": ["int4"], "granitemoe": ["w4a8-sparse50-distill"]}
USUAL |= {name: ["w4a8"] for name in ("qwen3_5_text", "gemma4_text", "granitemoehybrid")}
# Each of the others is much like one of these, so CI checks only its logits.
DISTINCT = [
    "gemma2",
    "phi3",
    "opt",
    "qwen3_moe",
    "gpt_oss",
    "qwen3_5_text",
    "gemma4_text",
    "granitemoehybrid",
]
SIMILAR = [name for name in tiny.NEWER if name not in DISTINCT]


@pytest.mark.parametrize("name", SIMILAR)
def test_a_similar_family_has_the_logits_of_transformers(tmp_path, name):
    checkpoint, tokens = tiny.make_checkpoint(tmp_path / name, name), tiny.some_tokens(1, 28)
    (fp32,) = ovbench.compress(checkpoint, "fp32", out=tmp_path / "models")
    found = tiny.scored_logits(fp32, tokens, kv_dtype="f32")
    assert tiny.relative_error(found, tiny.torch_logits(checkpoint, tokens)) < 1e-3


@pytest.fixture(
    scope="module",
    params=[*DISTINCT, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SIMILAR)],
)
def family(request, built, tmp_path_factory):
    root, name = tmp_path_factory.mktemp(request.param), request.param
    recipes = EVERY if os.environ.get("OVBENCH_TEST_EVERY_RECIPE") else USUAL.get(name, ["int8"])
    settings = {"distill.steps": 2} if any("distill" in recipe for recipe in recipes) else {}
    checkpoint = tiny.make_checkpoint(root / name, name)
    return checkpoint, built.compress(["fp32", *recipes], checkpoint, settings, out=root / "models")


def test_fp32_has_the_logits_of_transformers_and_each_variant_runs_on_both_kernels(family, built, tmp_path):
    checkpoint, (fp32, *others) = family
    paged = tiny.scored(fp32, kv_dtype="f32").load()
    # Windows have 8 tokens, and long rope begins after 16. A cache does not cross that switch.
    for prompt, length in ((3, 7), (5, 16), (20, 28)):
        tokens = tiny.some_tokens(2, length)
        expected = tiny.torch_logits(checkpoint, tokens)
        for graph in ("openvino_model.xml", "graphs/stateful.xml"):
            assert tiny.relative_error(tiny.openvino_logits(fp32 / graph, tokens, prompt), expected) < 1e-3
        assert tiny.relative_error(tiny.all_logits(paged, tokens), expected) < 1e-3
    for variant in map(Variant.open, others):
        stock = tiny.openvino_logits(variant.folder / "graphs/stateful.xml", tokens, prompt)
        if variant.audit.sparsity > 0.3:
            # Pruning leaves little of random weights, but each token's logits still resemble their own.
            alike, unrelated = (
                np.corrcoef(stock.ravel(), other.ravel())[0, 1] for other in (expected, expected[::-1])
            )
            least = 0.2 if checkpoint.name.startswith(("gemma3", "gemma4", "phi3")) else 0.5
            assert alike > least + abs(unrelated), variant.name
            assert np.linalg.norm(stock) == pytest.approx(np.linalg.norm(expected), rel=0.2), variant.name
        else:
            limit = 0.5 if variant.audit.weight_bits < 8 else 0.15
            errors = np.linalg.norm(stock - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert np.median(errors) < limit, variant.name  # A token can go to another expert.
        if variant.audit.weight_bits <= 8 and variant.name != "nf4":
            graphs = GraphSet.open(variant, usual_kernel(variant) or "packed", None, tmp_path)
            ours = tiny.openvino_logits(graphs.graph("stateful").xml, tokens, prompt, graphs.library)
            errors = np.linalg.norm(ours - stock, axis=-1) / np.linalg.norm(stock, axis=-1)
            # With w8a8, both kernels round the activations, each in its own way.
            assert np.median(errors) < (0.15 if variant.name.startswith("w8a8") else 0.08), variant.name
            assert sum(graphs.our_kernel.packing.formats.values()) == sum(
                layer.parameters for layer in variant.audit.layers
            )
    scoring = {"data": built.scoring, "window": 32, "windows": 2, "results": tmp_path}
    (row,) = ovbench.evaluate(fp32, **scoring)
    assert row["kl_divergence"] < 1e-4 and row["perplexity"] == pytest.approx(
        row["reference_perplexity"], 3e-3
    )
    sizes, audit = Sizes.of(json.loads((checkpoint / "config.json").read_text())), Variant.open(fp32).audit
    assert sizes.block_weights == sum(layer.parameters for layer in audit.layers if not layer.is_head)
    ir = Variant.open(fp32).ir
    assert (sizes.cached_values, sizes.recurrent_values) == (ir.cached_values, ir.recurrent_values)
    if others[0].name == "w4a8" or os.environ.get("OVBENCH_TEST_EVERY_RECIPE"):
        check_timing(next(other for other in others if other.name == "w4a8"), tmp_path)


def check_timing(folder, results):
    lengths = {"context": 12, "new_tokens": 3, "seconds": 0, "rounds": 1, "users": 2, "requests": 2}
    audit = Variant.open(folder).audit
    experts = [layer for layer in audit.layers if layer.experts > 1]
    kernel = None if os.environ.get("OVBENCH_TEST_EVERY_RECIPE") else "stock" if experts else "packed"
    rows = ovbench.run(folder, workload="generate,serve", kernel=kernel, results=results, **lengths)
    assert {row["status"] for row in rows} == {"ok"}, [row["reason"] for row in rows]
    if experts:
        assert {(layer.experts, layer.chosen) for layer in experts} == {(6, 2)}
        unread = sum(layer.weight_bytes for layer in experts) * 2 / 3
        read = sum(layer.weight_bytes for layer in audit.layers) - unread + audit.uncompressed_bytes
        assert audit.uncompressed_bytes >= 2 * 6 * 64 * 4  # The routers.
        assert rows[0]["active_weight_bytes"] == pytest.approx(read, abs=12)
        assert "every expert" not in (rows[0]["notes"] or "")


def meta(reference):
    model = MetaModel(resolve_source(str(reference)), False)
    model.attach(open_weights(model))
    return model


@torch.no_grad()
def test_calibration_sees_an_expert_that_no_token_chooses(tmp_path):
    def shun(model):
        model.model.layers[0].mlp.router.bias[3] = -1e4

    model, tokens = (
        meta(tiny.make_checkpoint(tmp_path, "gpt_oss", shun)),
        torch.from_numpy(tiny.some_tokens(1)),
    )
    activations, block = Activations(model, tokens), model.blocks[0]
    with model.filled(block.slots):
        outputs = [activations.run(block, activations.hidden[0])]
        seen = sum_over_inputs(
            block.slots,
            lambda x: torch.tensor(len(x)),
            lambda: outputs.append(activations.run(block, activations.hidden[0])),
        )
    assert set(map(int, seen.values())) == {20} and len(seen) == 4 + 3 * 6
    assert torch.allclose(*outputs, atol=1e-6)


@torch.no_grad()
def test_synthetic_weights_route_evenly(tmp_path):
    sizes = "hidden_size: 256, moe_intermediate_size: 64, num_hidden_layers: 12, num_attention_heads: 4"
    sizes += ", vocab_size: 4096"
    (card := tmp_path / "card.yaml").write_text(
        f"config: {{model_type: qwen3_moe, {sizes}, num_experts: 16, num_experts_per_tok: 2}}"
    )
    model, counts = meta(card), []
    activations = Activations(
        model, torch.randint(4096, (1, 512), generator=torch.Generator().manual_seed(0))
    )
    for block, mixture in zip(model.blocks, model.mixtures, strict=True):
        mixture.register_forward_pre_hook(
            lambda _, given: counts.append(given[1].flatten().bincount(minlength=16))
        )
        with model.filled(block.slots):
            activations.advance(block)
    assert torch.stack(counts).min() > 64 / 3 and torch.stack(counts).max() < 2 * 64, counts


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("olmoe", "Olmoe"),
        pytest.param("lfm2", "older transformers", marks=pytest.mark.exhaustive),
        ("mamba", "MambaMixer"),
    ],
)
def test_another_architecture_is_refused_without_its_weights_and_the_advice_works(
    built, tmp_path, family, cause
):
    source = tiny.make_checkpoint(tmp_path / "Other", family, config=tiny.TORCH_ONLY[family])
    said = tiny.cli("inspect", source, cwd=tmp_path, expect=2)
    assert "can be read" not in said.stdout
    weights = (source / "model.safetensors").rename(tmp_path / "weights")
    (source / "model.safetensors").write_text("not read")
    with pytest.raises(ovbench.InputError, match=cause) as refused:
        ovbench.compress(source, "fp32", out=tmp_path)
    weights.replace(source / "model.safetensors")
    (advice,) = re.findall("`ovbench (.*?)`", str(refused.value))
    assert "--engine torch" in advice
    if family != "lfm2":  # The command is the same, and test_torch.py generates with each of them.
        return
    quick = "--workload generate --context 8 --new-tokens 3 --rounds 1 --format json"
    quick += " --attention eager --torch-mode dynamic"
    done = tiny.cli(*f"{advice.replace('SOURCE', str(source))} {quick}".split(), cwd=tmp_path)
    assert [row["status"] for row in json.loads(done.stdout)] == ["ok", "ok"]
    (row,) = ovbench.evaluate(
        source, engine="torch", data=built.scoring, window=32, windows=2, results=tmp_path
    )
    assert row["perplexity"] > 1

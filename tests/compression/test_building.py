import functools
import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ovbench
from ovbench import InputError, OvbenchError
from ovbench.artifacts.audit import read_codes
from ovbench.artifacts.variant import Variant, variant_folders
from ovbench.compression import estimate
from ovbench.compression.assemble.conformance import require_conformance
from ovbench.compression.plan import plan_jobs
from ovbench.compression.recipe.loading import load_recipes
from ovbench.models.architecture import instantiate
from ovbench.models.meta_model import MetaModel
from ovbench.models.source import resolve_source
from tests import tiny

DOWN = "model.layers.1.mlp.down_proj"


def weights_of(folder, layer=DOWN):
    return read_codes(Variant.open(folder).ir, f"{layer}.weight")


def test_a_match_is_reused_and_anything_else_needs_force(copy):
    weights = copy.model / "w8a8/openvino_model.bin"
    before = weights.stat().st_mtime_ns
    assert copy.compress("w8a8") == [copy.model / "w8a8"]
    with pytest.raises(InputError, match=r"another recipe \(quantize.smooth_alpha=0.5\).*--force"):
        copy.compress("w8a8", overrides={"quantize.smooth_alpha": 0.7})
    with pytest.raises(InputError, match="other text"):
        copy.compress("w8a8", calibration=copy.scoring)
    assert weights.stat().st_mtime_ns == before
    copy.compress("w8a8", overrides={"quantize.overflow_fix": False}, force=True)
    assert np.abs(weights_of(copy.model / "w8a8", "model.layers.0.self_attn.q_proj").astype(int)).max() > 100
    tiny.make_checkpoint(copy.checkpoint, "llama", lambda model: model.model.norm.weight.add_(1))
    with pytest.raises(InputError, match="other weights"):
        copy.compress("fp32")


def test_force_never_deletes_a_folder_that_is_no_variant(copy):
    (copy.model / "notes").mkdir()
    (copy.model / "notes/keep.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        copy.compress("fp32", name="notes", force=True)
    with pytest.raises(InputError, match="cannot name a variant"):
        copy.compress("fp32", name="../escape")


def test_every_method_and_pattern_and_one_pass_for_equal_pruning(copy, capfd):
    recipes = {
        "wanda": "prune: {method: wanda, pattern: unstructured, sparsity: 0.5}",
        "wanda-int8": "prune: {method: wanda, pattern: unstructured, sparsity: 0.5}\nquantize: {}",
        "magnitude": "prune: {method: magnitude, pattern: unstructured, sparsity: 0.5}",
        "two-of-four": "prune: {method: sparsegpt, pattern: 2:4}",
    }
    for name, text in recipes.items():
        (copy.root / f"{name}.yaml").write_text(text)
    copy.compress([copy.root / f"{name}.yaml" for name in recipes])
    said = capfd.readouterr().err
    assert "wanda, wanda-int8: 8 x 64 tokens" in said and "it takes roughly" in said
    dense = load_file(copy.checkpoint / "model.safetensors")[f"{DOWN}.weight"].numpy()
    wanda, magnitude = weights_of(copy.model / "wanda"), weights_of(copy.model / "magnitude")
    assert ((wanda == 0).sum(axis=1) == 68).all()
    np.testing.assert_array_equal(wanda[wanda != 0], dense[wanda != 0])
    np.testing.assert_array_equal(magnitude, dense * (np.abs(dense) > np.median(np.abs(dense))))
    assert ((wanda == 0) != (magnitude == 0)).any()
    assert (weights_of(copy.model / "wanda-int8")[wanda == 0] == 0).all()
    assert (np.count_nonzero(weights_of(copy.model / "two-of-four").reshape(-1, 4), axis=1) == 2).all()


def test_a_sparse_checkpoint_is_not_pruned_again(copy):
    def sparsify(model):
        for name, weight in model.model.layers.named_parameters():
            if weight.ndim == 2:
                weight[torch.rand_like(weight) < (0.6 if "attn" in name else 0.8)] = 0
                weight += 0.05 * weight.sign()

    source = tiny.make_checkpoint(copy.root / "pruned", "llama", sparsify)
    (folder,) = copy.compress("w8a8-sparse70", source)
    original = load_file(source / "model.safetensors")
    for layer in (DOWN, "model.layers.0.self_attn.q_proj"):
        np.testing.assert_array_equal(weights_of(folder, layer) == 0, original[f"{layer}.weight"] == 0)
    assert "not pruned again" in Variant.open(folder).manifest.notes[0]


def test_a_layer_with_outliers_is_found_by_measuring(copy):
    def plant_outliers(model):
        # Their product has long tails in every channel, which SmoothQuant cannot move into the weights.
        mlp = model.model.layers[1].mlp
        mlp.gate_proj.weight[:, :] *= 6
        mlp.up_proj.weight[:, :] *= 6

    source = tiny.make_checkpoint(copy.root / "spiky", "llama", plant_outliers)
    (folder,) = copy.compress("w8a8", source, {"quantize.max_activation_error": 0.025})
    manifest = Variant.open(folder).manifest
    layers = {layer.name: layer for layer in manifest.audit.layers}
    assert {layer.weight_type for layer in layers.values()} == {"i8"}
    assert not layers[DOWN].int8_activations
    assert layers["model.layers.0.self_attn.q_proj"].int8_activations
    assert all(
        layers[name].int8_activations == (error <= 0.025)
        for name, error in manifest.activation_errors.items()
    )


def job_for(built, recipe, out):
    source = resolve_source(str(built.checkpoint))
    return source, plan_jobs(source, load_recipes([recipe]), None, out)[0]


@pytest.mark.parametrize(
    ("stored", "miss"), [("fp32", "stored as f32, not i8"), ("w8a8", "are zero, not 70")]
)
def test_a_variant_that_misses_its_recipe_is_an_error(built, tmp_path, stored, miss):
    variant = Variant.open(built.model / stored)
    names = {layer.name for layer in variant.audit.layers}
    with pytest.raises(OvbenchError, match=miss):
        require_conformance(
            job_for(built, "w8a8-sparse70", tmp_path)[1], variant.ir, variant.audit, names, pruned_here=True
        )


@pytest.mark.parametrize(
    ("recipe", "probe", "room", "message"),
    [
        (
            "fp32",
            "free_disk",
            10**10,
            r"about 26.6 GB of disk.* 10.0 GB is free.*model.layers=11, which would fit",
        ),
        ("w8a8", "available_memory", 10**9, r"about [\d.]+ GB of memory, and 1.0 GB is available.*narrower"),
    ],
)
def test_too_little_room_is_refused_with_the_numbers(tmp_path, monkeypatch, recipe, probe, room, message):
    monkeypatch.setattr(estimate, probe, lambda *_: room)
    source = resolve_source("mpt-7b")
    with pytest.raises(InputError, match=message):
        estimate.require_room(
            MetaModel(source, False), plan_jobs(source, load_recipes([recipe]), None, tmp_path)
        )


def test_too_little_text_is_refused_before_anything_is_written(copy):
    copy.calibration.write_text(tiny.prose(3, words=100))
    with pytest.raises(InputError, match=r"Too little calibration text.*calibration.samples=\d"):
        copy.compress("w8a8", name="new")
    assert not list(copy.model.glob("*new*"))


def test_a_lost_tensor_is_named(copy):
    tensors = load_file(copy.checkpoint / "model.safetensors")
    del tensors[f"{DOWN}.weight"]
    save_file(tensors, copy.checkpoint / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks the tensor {DOWN}"):
        ovbench.compress(copy.checkpoint, "fp32", name="new", out=copy.model.parent)


def test_remote_code_does_not_run_unasked(copy):
    config = json.loads((copy.checkpoint / "config.json").read_text())
    config |= {
        "model_type": "mine",
        "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"},
    }
    (copy.checkpoint / "config.json").write_text(json.dumps(config))
    (copy.checkpoint / "mine.py").write_text(f"open({str(copy.root / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        ovbench.compress(copy.checkpoint, "fp32", name="new", out=copy.model.parent)
    assert not (copy.root / "ran").exists()


def kill_builder(build, when):
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build)
        while not (building.done() or when.exists()):
            time.sleep(0.001)
        for builder in multiprocessing.active_children():
            builder.kill()
        with pytest.raises(OvbenchError, match="was killed"):
            building.result()


def test_a_kill_leaves_nothing_finished_and_two_builders_make_one_variant(copy, capfd):
    kill_builder(lambda: copy.compress("fp32", name="new"), when=copy.model / ".new.partial")
    assert "new" not in [folder.name for folder in variant_folders(copy.model)]

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda _: ovbench.compress(copy.checkpoint, "fp32", name="new", out=copy.model.parent),
                range(2),
            )
        )
    messages = capfd.readouterr().err
    assert messages.count("Wrote") == 1
    assert not (copy.model / ".new.partial").exists()
    np.testing.assert_array_equal(weights_of(copy.model / "new"), weights_of(copy.model / "fp32"))


def test_a_killed_build_resumes_after_its_last_block_and_gives_the_same_weights(copy, capfd):
    build = functools.partial(copy.compress, "w8a8-sparse70", name="new")
    kill_builder(build, when=copy.model / ".new.partial/resume.safetensors")
    with (copy.model / ".new.partial/openvino_model.bin").open("ab") as weights:
        weights.write(b"half a block")
    build()
    assert "resuming after block" in capfd.readouterr().err
    resumed, whole = (copy.model / name for name in ("new", "w8a8-sparse70"))
    assert (resumed / "openvino_model.bin").read_bytes() == (whole / "openvino_model.bin").read_bytes()
    assert {path.name for path in resumed.iterdir()} == {path.name for path in whole.iterdir()}
    assert Variant.open(resumed).manifest.activation_errors == Variant.open(whole).manifest.activation_errors


def test_influential_blocks_and_values_keep_more_weights_and_the_whole_its_sparsity(copy):
    def muffle_the_first_block(model):
        for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
            layer.weight *= 0.01

    source = tiny.make_checkpoint(copy.root / "muffled", "llama", muffle_the_first_block)
    audit = Variant.open(copy.compress("w8a8-sparse70", source)[0]).audit
    zeros = {layer.name: layer.zeros / layer.parameters for layer in audit.layers}
    assert zeros["model.layers.0.mlp.down_proj"] > 0.75 > 0.7 > zeros["model.layers.1.mlp.down_proj"]
    assert zeros["model.layers.1.self_attn.v_proj"] < zeros["model.layers.1.self_attn.q_proj"] - 0.15
    assert 0.7 <= audit.sparsity < 0.72


def test_a_broken_install_is_not_blamed_on_the_config(built, monkeypatch):
    def fail(*_, **__):
        raise ModuleNotFoundError("Could not import") from RuntimeError("torchvision::nms does not exist")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_config", fail)
    with pytest.raises(ovbench.InputError, match=r"torchvision::nms .* from the same index"):
        instantiate(None, json.loads((built.checkpoint / "config.json").read_text()), "m", False)

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ovbench
from ovbench import InputError
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.compression.build import build
from ovbench.compression.plan import plan_jobs
from ovbench.compression.recipe.loading import load_recipes
from ovbench.inspection.source_facts import source_facts
from ovbench.models.quantized.integers import unpack_words
from ovbench.models.source import resolve_source
from tests import tiny
from tests.bench.test_run import QUICK
from tests.compression.test_schemes import executed_layers
from tests.sources import packers
from tests.sources.packers import awq_gemm, awq_gemv, gptq, int8_tensors, packed_tensors


def in_config(method, **settings):
    return {"config.json": {"quant_method": method, **settings}}


def tensors_config(activations=None, **weights):
    group = {"weights": {"type": "int", **weights}, "input_activations": activations, "targets": ["Linear"]}
    return in_config("compressed-tensors", config_groups={"group_0": group})


def scale_activations(stored, floats):
    factors = torch.linspace(0.5, 2, 128)
    stored["gpt_neox.layers.1.mlp.act.scales"] = factors
    floats["gpt_neox.layers.1.mlp.dense_4h_to_h.weight"] /= factors


ACT_ORDER = in_config("gptq", bits=4, group_size=32, desc_act=True, sym=False)
# The layout, bits and group size, what else to do, and the type that the IR must have.
FORMS = {
    "gptq-act-order": (gptq, 4, 32, {"shuffled": True, "files": ACT_ORDER}, "u4"),
    "gptq-2": (gptq, 2, 32, {"files": {"quantize_config.json": {"bits": 2, "group_size": 32}}}, "u2"),
    "gptq-3-no-config": (gptq, 3, 16, {"shuffled": True}, "u4"),
    "gptq-8-one-group": (gptq, 8, -1, {"symmetric": True, "g_idx": False}, "i8"),
    "gptq-8-groups": (
        gptq,
        8,
        32,
        {"v2": True, "files": in_config("gptq", checkpoint_format="gptq_v2")},
        "u8",
    ),
    "gptq-v2-short-group": (
        gptq,
        4,
        48,
        {"symmetric": True, "v2": True, "files": in_config("gptq", group_size=48)},
        "i4",
    ),
    "awq-gemm": (
        awq_gemm,
        4,
        32,
        {"files": in_config("awq", version="GEMM"), "edit": scale_activations},
        "u4",
    ),
    "awq-gemv-no-config": (awq_gemv, 4, 16, {}, "u4"),
    "w4a16": (
        packed_tensors,
        4,
        32,
        {"shuffled": True, "files": tensors_config(num_bits=4, group_size=32, symmetric=False)},
        "u4",
    ),
    "w8a16": (packed_tensors, 8, -1, {"symmetric": True, "files": tensors_config(num_bits=8)}, "i8"),
    "w8a8-masked": (
        int8_tensors,
        8,
        -1,
        {"symmetric": True, "masked": True, "files": tensors_config({"dynamic": True}, num_bits=8)},
        "i8",
    ),
}


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("quantized") / "neox", "gpt_neox")


def keep(folder, *overrides):
    """In this process, which spares each form the start of a worker."""
    source = resolve_source(str(folder))
    jobs = plan_jobs(
        source,
        load_recipes(["keep"], dict(override.split("=") for override in overrides)),
        None,
        folder.parent / "models",
    )
    build(source, jobs, None, force=True, trust_remote_code=False)
    return Variant.open(jobs[0].folder)


def logit_error(variant, expected):
    tokens = tiny.some_tokens()
    actual = tiny.openvino_logits(variant.folder / "graphs/stateful.xml", tokens, prompt=14)
    return tiny.relative_error(actual, tiny.torch_logits(expected, tokens))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_each_form_stays_compressed_and_matches_its_dequantized_model(neox, tmp_path, form):
    *arguments, options, stored_as = FORMS[form]
    expected = packers.convert(neox, tmp_path / "quantized", *arguments, **options)
    variant = keep(tmp_path / "quantized")
    assert logit_error(variant, expected) < 0.01
    assert [layer.weight_type for layer in variant.audit.layers].count(stored_as) == 7
    assert executed_layers(variant.ir.xml)["f32", stored_as] == 7
    assert "quantization_config" not in variant.config
    if form in ("gptq-act-order", "gptq-8-groups", "awq-gemm", "w4a16"):
        graphs, tokens = GraphSet.open(variant, "packed", None, tmp_path), tiny.some_tokens()
        integers = sum(layer.parameters for layer in variant.audit.layers if layer.weight_type == stored_as)
        assert graphs.our_kernel.packing.formats == {f"int{stored_as[1]}": integers}
        packed = tiny.openvino_logits(graphs.graph("stateful").xml, tokens, 14, graphs.library)
        assert tiny.relative_error(packed, tiny.torch_logits(expected, tokens)) < 0.02


def test_the_float_embedding_and_head_can_be_rounded(neox, tmp_path):
    *arguments, options, _ = FORMS["awq-gemm"]
    expected = packers.convert(neox, tmp_path / "quantized", *arguments, **options)
    variant = keep(tmp_path / "quantized", "quantize.int8_ends=true")
    assert [layer.weight_type for layer in variant.audit.layers][-2:] == ["u4", "i8"]
    assert logit_error(variant, expected) < 0.02


def test_a_checkpoints_int8_activations_can_be_kept(neox, tmp_path):
    *arguments, options, _ = FORMS["w8a8-masked"]
    packers.convert(neox, tmp_path / "quantized", *arguments, **options)
    assert (
        executed_layers(keep(tmp_path / "quantized", "quantize.int8_activations=true").ir.xml)["u8", "i8"]
        == 7
    )


def test_run_just_works_on_pickled_shards_of_conv1d_layers_and_other_recipes_warn(tmp_path, capfd):
    folder = tmp_path / "theirs"
    expected = packers.convert(
        tiny.make_checkpoint(tmp_path / "gpt2", "gpt2"), folder, gptq, 4, 32, shuffled=True
    )
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for shard in (1, 2):
        torch.save(dict(tensors[shard - 1 :: 2]), folder / f"gptq-4bit-0000{shard}-of-00002.pt")
    settings = {
        "engine": "genai,torch",
        "workload": "step",
        "out": tmp_path,
        "results": tmp_path / "results",
    }
    kept, in_torch = ovbench.run(folder, **settings | {"out": tmp_path / "models"}, **QUICK)
    assert (kept["variant"], kept["status"], in_torch["status"]) == ("keep", "ok", "skipped")
    assert logit_error(Variant.open(tmp_path / "models/theirs/keep"), expected) < 0.01
    (again,) = ovbench.compress(folder, "int8", out=tmp_path / "models")
    assert "rounds twice" in capfd.readouterr().err
    assert logit_error(Variant.open(again), expected) < 0.03
    (folder / "gptq-4bit-00002-of-00002.pt").unlink()
    assert "00002-of-00002.pt is missing" in tiny.cli("inspect", folder, cwd=tmp_path, expect=2).stderr


def test_inspect_says_where_each_setting_came_from(neox, tmp_path):
    packers.convert(
        neox, tmp_path / "q", gptq, 3, 32, shuffled=True, files={"quantize_config.json": {"bits": 3}}
    )
    facts = json.loads(tiny.cli("inspect", "q", "--format", "json", cwd=tmp_path).stdout)
    assert (facts["readable"], facts["quantized_layers"]) == (True, 7)
    assert [tuple(facts["settings"][key].values()) for key in ("bits", "group_size", "desc_act")] == [
        (3, "quantize_config.json"), (32, "the tensors"), (True, "the tensors"),
    ]  # fmt: skip
    assert "--recipe keep" in tiny.cli("inspect", "q", cwd=tmp_path).stdout


def zero_g_idx(stored, _):
    stored["gpt_neox.layers.1.mlp.dense_4h_to_h.g_idx"].zero_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": in_config("gptq", bits=8)}, "config.json says bits is 8, but .* has bits 4"),
        ({"files": in_config("gptq", group_size=16)}, "says group_size is 16"),
        ({"files": in_config("awq")}, "says quant_method is awq"),
        ({"files": in_config("gptq", sym=True)}, "zero points .* not all in the middle"),
        (
            {"files": in_config("gptq", checkpoint_format="gptq_v2"), "symmetric": True},
            "says format is gptq_v2",
        ),
        ({"files": ACT_ORDER, "g_idx": False}, "cannot be reconstructed"),
        ({"files": ACT_ORDER, "edit": zero_g_idx}, "cannot be reconstructed"),
        ({"files": in_config("gptq", desc_act=False), "shuffled": True}, "out of order"),
        ({"files": ACT_ORDER | {"quantize_config.json": {"bits": 3}}}, "quantize_config.json says 3"),
        ({"files": in_config("gptq", checkpoint_format="marlin")}, "Marlin"),
        ({"files": in_config("exl2")}, "exl2"),
        ({"files": in_config("bitsandbytes")}, "bitsandbytes"),
    ],
)
def test_what_would_give_garbage_is_refused(neox, tmp_path, options, message):
    packers.convert(neox, tmp_path / "q", gptq, 4, 32, **options)
    with pytest.raises(InputError, match=message):
        keep(tmp_path / "q")
    assert not (tmp_path / "models").exists()


def test_other_layouts_are_recognised_without_a_config(neox, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(InputError, match="GGUF"):
        resolve_source(str(tmp_path))
    (tmp_path / "config.json").write_bytes((neox / "config.json").read_bytes())
    save_file({"layer.q_invperm": torch.zeros(1)}, tmp_path / "output.safetensors")
    assert "EXL2" in source_facts(resolve_source(str(tmp_path)))["problem"]


@given(bits=st.sampled_from([2, 3, 4, 8]), rows=st.integers(1, 3), count=st.integers(1, 100))
def test_words_unpack_to_what_was_packed(bits, rows, count):
    fields = np.random.default_rng(count).integers(2**bits, size=(rows, count))
    np.testing.assert_array_equal(unpack_words(packers.pack(fields, bits), bits)[:, :count], fields)

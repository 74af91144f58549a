import json
from collections import Counter

import numpy as np
import openvino as ov
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ovbench import InputError
from ovbench.artifacts.audit import read_codes
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.ir_writer import pack_codes, unpack_codes
from ovbench.artifacts.variant import Variant
from tests import tiny

# The stored type of the blocks, and the logits' largest relative error.
SCHEMES = {
    "fp16": ("f16", 0.003), "bf16": ("bf16", 0.02), "int8": ("i8", 0.03), "w8a16": ("i8", 0.03),
    "int4": ("u4", 0.25), "nf4": ("nf4", 0.3), "w8a8-dynamic": ("i8", 0.08),
}  # fmt: skip


@pytest.fixture(scope="module")
def schemes(built, tmp_path_factory):
    root = tmp_path_factory.mktemp("schemes")
    checkpoint = tiny.make_checkpoint(root / "neox", "gpt_neox")
    folders = built.compress(list(SCHEMES), checkpoint, out=root / "models")
    return checkpoint, {folder.name: Variant.open(folder) for folder in folders}


def executed_layers(xml):
    nodes = (
        ov.Core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model().get_ops()
    )
    linear = (node for node in nodes if node.rt_info["layerType"].value in ("FullyConnected", "Convolution"))
    return Counter(
        tuple(node.get_input_element_type(port).get_type_name() for port in (0, 1)) for node in linear
    )


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_is_stored_as_named_and_matches_pytorch(schemes, name, tmp_path):
    checkpoint, variants = schemes
    variant, tokens, (stored_as, tolerance) = variants[name], tiny.some_tokens(), SCHEMES[name]
    assert {layer.weight_type for layer in variant.audit.layers if not layer.is_head} == {stored_as}
    assert (variant.manifest.calibration is not None) == (name in ("int4", "w8a8-dynamic"))
    expected, graph_set = (
        tiny.torch_logits(checkpoint, tokens),
        GraphSet.open(variant, "stock", "convolution", tmp_path),
    )
    for graph in ("stored", "stateful"):
        actual = tiny.openvino_logits(graph_set.graph(graph).xml, tokens, prompt=14)
        assert tiny.relative_error(actual, expected) < tolerance, graph


@pytest.mark.parametrize(
    ("name", "types"), [("int4", ("f32", "u4")), ("int8", ("f32", "i8")), ("w8a8-dynamic", ("u8", "i8"))]
)
def test_openvino_runs_them_without_expanding_the_weights(schemes, name, types):
    assert executed_layers(schemes[1][name].folder / "graphs/stateful.xml")[types] >= 8


def test_synthetic_4bit_weights_have_the_structure_of_real_ones(schemes, built, tmp_path):
    checkpoint, variants = schemes
    for folder in built.compress("int4,nf4", checkpoint, out=tmp_path, synthetic=True):
        pair = (folder / "openvino_model.xml", variants[folder.name].ir.xml)
        operations = [
            Counter(node.get_type_name() for node in ov.Core().read_model(xml).get_ops()) for xml in pair
        ]
        assert operations[0] == operations[1]
        assert executed_layers(pair[0]) == executed_layers(pair[1])
        assert np.isfinite(tiny.openvino_logits(pair[0], tiny.some_tokens(), prompt=14)).all()


def test_nncfs_gptq_comes_closer_than_plain_rounding(schemes, built, tmp_path):
    checkpoint, errors = schemes[0], {}
    tokens = AutoTokenizer.from_pretrained(checkpoint)(tiny.prose(2, 60), return_tensors="np").input_ids[
        :, :60
    ]
    for gptq in (False, True):
        settings = {"quantize.gptq": gptq, "quantize.awq": False, "quantize.scale_estimation": False}
        (folder,) = built.compress("int4", checkpoint, settings, out=tmp_path / str(gptq))
        logits = tiny.openvino_logits(folder / "openvino_model.xml", tokens, prompt=tokens.shape[1])
        errors[gptq] = tiny.relative_error(logits, tiny.torch_logits(checkpoint, tokens))
    assert errors[True] < errors[False]


def test_a_group_size_that_does_not_divide_is_refused_with_one_that_does(copy):
    with pytest.raises(InputError, match=r"group size 64 does not divide the 96 inputs.*group_size=8"):
        copy.compress("int4")
    assert not list(copy.model.glob("*int4*"))


@pytest.mark.slow
def test_recovery_and_distillation_come_closer_to_the_dense_model_and_keep_the_pattern(copy):
    recipes = {
        "once": "prune: {pattern: 2:4}",
        "refitted": "prune: {pattern: 2:4}\nrecover: {epochs: 4}",
        "distilled": "prune: {pattern: 2:4}\nrecover: {epochs: 4}\ndistill: {steps: 200}",
    }
    for name, text in recipes.items():
        (copy.root / f"{name}.yaml").write_text(f"{text}\ncalibration: {{samples: 24, length: 64}}")
    arguments = ("--recipe", ",".join(f"{name}.yaml" for name in recipes), "--calibration", copy.calibration)
    assert (
        "refitted, distilled.pruned: 24 x 64"
        in tiny.cli("compress", "Tiny", *arguments, cwd=copy.root).stderr
    )
    assert not list(copy.model.glob("*.partial"))
    flags = ("--recipe", ",".join(recipes), "--data", copy.scoring, "--window", 64, "--format", "json")
    once, refitted, distilled = json.loads(tiny.cli("eval", "models/tiny", *flags, cwd=copy.root).stdout)
    assert once["kl_divergence"] > refitted["kl_divergence"] > distilled["kl_divergence"]
    weights = read_codes(Variant.open(copy.model / "distilled").ir, "model.layers.1.mlp.down_proj.weight")
    assert (np.count_nonzero(weights.reshape(-1, 4), axis=1) == 2).all()


def test_distillation_resumes_from_its_checkpoint(built, tmp_path, monkeypatch):
    import torch

    from ovbench.compression.recipe.schema import Calibration, Distill
    from ovbench.compression.train import distill as training
    from ovbench.models.meta_model import MetaModel, open_weights
    from ovbench.models.source import resolve_source

    @torch.no_grad()
    def train(checkpoint):
        student, teacher = (MetaModel(resolve_source(str(built.checkpoint)), False) for _ in range(2))
        for model in (student, teacher):
            model.attach(open_weights(model))
        student.replacements = {"model.layers.0.self_attn.q_proj": lambda: torch.eye(96)}
        tokens = tiny.some_tokens(1, 500)[0]
        return training.distill(
            student, teacher, tokens, Calibration(length=16), Distill(steps=6), checkpoint
        )

    whole, _ = train(tmp_path / "whole")
    save = training._save

    def save_and_stop(*arguments):
        save(*arguments)
        if arguments[2] == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "parts")
    resumed, steps = train(tmp_path / "parts")
    assert steps == 6
    torch.testing.assert_close(resumed, whole)


@given(bits=st.sampled_from([2, 4]), rows=st.integers(1, 5), columns=st.integers(1, 9))
def test_narrow_codes_are_packed_as_openvino_reads_them(bits, rows, columns):
    codes = np.random.default_rng([rows, columns]).integers(2**bits, size=(rows, columns), dtype=np.uint8)
    packed = pack_codes(codes, bits)
    np.testing.assert_array_equal(unpack_codes(packed, bits, codes.shape), codes)
    tensor = ov.Tensor(getattr(ov.Type, f"u{bits}"), codes.shape)
    tensor.data[:] = packed
    converted = ov.opset13.convert(ov.op.Constant(tensor), np.float32)
    result = ov.Tensor(ov.Type.f32, codes.shape)
    assert ov.Model([converted], []).evaluate([result], [])
    np.testing.assert_array_equal(result.data, codes)

"""The fused graph is the stored one, with fewer nodes."""

from collections import Counter

import numpy as np
import pytest

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.system.child import call_in_child
from tests import tiny


def with_uneven_norms(model):
    import torch

    for name, weight in model.named_parameters():
        weight *= torch.rand_like(weight) + 0.5 if "norm" in name else 3 if "_proj" in name else 1


def both_graphs(graph_set, tokens):
    """The logits of the stateful graph: as stored, fused, and fused in f16. Also the fused one's nodes."""
    import openvino as ov
    from openvino.passes import ConvertFP32ToFP16, Manager

    from ovbench.artifacts.inputs import prompt_inputs
    from ovbench.artifacts.kernels.extension import Extension
    from ovbench.artifacts.kernels.fusing import fuse
    from ovbench.artifacts.loading import make_core

    core, ir = make_core(graph_set.library), graph_set.graph("stateful")
    models = [core.read_model(ir.xml) for _ in range(3)]
    for model in models[1:]:
        fuse(model, Extension(graph_set.library))
    (passes := Manager()).register_pass(ConvertFP32ToFP16())
    passes.run_passes(models[2])
    ours = [node for node in models[2].get_ops() if node.get_type_name() in ("PackedStages", "PackedRows")]
    assert {node.get_output_element_type(0) for node in ours} == {ov.Type.f16}
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    logits = [
        core.compile_model(model, "CPU", exact)(prompt_inputs(ir.inputs, tokens))["logits"]
        for model in models
    ]
    return logits, Counter(node.get_type_name() for node in models[1].get_ops())


@pytest.mark.parametrize(
    "architecture",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "falcon-rw", "granite"))],
)
def test_fusing_changes_only_the_rounding_and_takes_f16(tmp_path, monkeypatch, architecture):
    monkeypatch.chdir(tmp_path)
    tiny.make_checkpoint(tmp_path / "m", architecture, with_uneven_norms, {"tie_word_embeddings": True})
    graph_set = GraphSet.open(
        Variant.open(ovbench.compress("m", "int8")[0].absolute()), "packed", None, tmp_path
    )
    (stored, fused, narrow), nodes = call_in_child(both_graphs, graph_set, tiny.some_tokens(30, 19))
    # A last bit can tip a rounding to int8, and the later tokens of that sequence then differ by such steps.
    errors = np.linalg.norm(fused - stored, axis=2) / np.linalg.norm(stored, axis=2)
    assert np.median(errors) < 1e-5 and errors.max() < 0.1 and tiny.relative_error(narrow, stored) < 0.05
    assert not nodes["SparseLinear"]
    if architecture == "llama":  # One before the first attention, and one after each.
        assert nodes["PackedStages"] == nodes["ScaledDotProductAttention"] + 1
        assert nodes["ReduceMean"] <= 1  # The mask reads the first norm's shape.

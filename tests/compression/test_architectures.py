import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=tiny.ARCHITECTURES)
def family(request, built, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    checkpoint = tiny.make_checkpoint(root / request.param, request.param, max_shard_size="200KB")
    folders = built.compress("fp32,w8a8,w8a8-sparse70", checkpoint, out=root / "models")
    tokens = tiny.some_tokens()
    return {folder.name: folder for folder in folders}, tokens, tiny.torch_logits(checkpoint, tokens)


@pytest.mark.parametrize("graph", ["openvino_model.xml", "graphs/stateful.xml"])
@pytest.mark.parametrize(("recipe", "tolerance"), [("fp32", 1e-4), ("w8a8", 0.12)])
def test_logits_match_pytorch_through_prefill_and_cached_steps(family, graph, recipe, tolerance):
    folders, tokens, expected = family
    actual = tiny.openvino_logits(folders[recipe] / graph, tokens, prompt=14)
    assert tiny.relative_error(actual[:, :14], expected[:, :14]) < tolerance
    assert tiny.relative_error(actual[:, 14:], expected[:, 14:]) < tolerance


def test_the_paged_graph_that_is_scored_has_pytorchs_logits(family):
    folders, tokens, expected = family
    assert tiny.relative_error(tiny.scored_logits(folders["fp32"], tokens), expected) < 2e-3


@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-sparse70"])
def test_derived_graphs_compute_what_the_stored_one_does(family, recipe):
    folders, tokens, _ = family
    stored = tiny.openvino_logits(folders[recipe] / "openvino_model.xml", tokens, prompt=14)
    derived = tiny.openvino_logits(folders[recipe] / "graphs/stateful-convolution.xml", tokens, prompt=14)
    assert tiny.relative_error(derived, stored) < 0.02


@pytest.mark.parametrize("graph", ["stateful", "stateful-convolution"])
def test_attention_stays_fused_and_int8_kernels_run(family, graph):
    compiled = ov.Core().compile_model(family[0]["w8a8"] / f"graphs/{graph}.xml", "CPU")
    executed = [
        (node.rt_info["layerType"].value, node.rt_info["runtimePrecision"].value)
        for node in compiled.get_runtime_model().get_ops()
    ]
    assert [kind for kind, _ in executed].count("ScaledDotProductAttention") == 2
    assert (
        sum(kind in ("FullyConnected", "Convolution") and precision == "u8" for kind, precision in executed)
        >= 6
    )


def test_stored_block_weights_are_sparse_seven_bit_integers(family):
    folder = family[0]["w8a8-sparse70"]
    *blocks, head = Variant.open(folder).audit.layers
    constants = {
        node.friendly_name: node for node in ov.Core().read_model(folder / "openvino_model.xml").get_ops()
    }
    for layer in blocks:
        weights = constants[f"{layer.name}.weight"].data
        assert weights.dtype == np.int8
        assert layer.zeros == (weights == 0).sum() >= 0.35 * weights.size
        assert not layer.int8_activations or np.abs(weights).max() <= 64
    assert sum(layer.zeros for layer in blocks) >= 0.7 * sum(layer.parameters for layer in blocks)
    assert head.is_head
    assert head.weight_type == "i8"
    assert head.zeros < 0.1 * head.parameters


def test_the_sparse_kernel_matches_the_same_weights_with_float_activations(family, tmp_path):
    folders, tokens, _ = family
    unrounded = ov.Core().read_model(folders["w8a8-sparse70"] / "openvino_model.xml")
    for node in unrounded.get_ops():
        if node.get_type_name() == "FakeQuantize":
            node.output(0).replace(ops.subtract(node.input_value(0), node.input_value(1)).output(0))
    expected = tiny.openvino_logits(unrounded, tokens, prompt=14)
    graph_set = GraphSet.open(Variant.open(folders["w8a8-sparse70"]), "sparse", None, tmp_path)
    # Projections of one input are fused, and so is a SwiGLU network.
    is_gated = any("gate_proj" in name for name in graph_set.our_kernel.packing.operations)
    assert len(graph_set.our_kernel.packing.operations) == (7 if is_gated else 9)
    for name in ("stored", "stateful"):
        sparse = tiny.openvino_logits(graph_set.graph(name).xml, tokens, 14, graph_set.library)
        assert tiny.relative_error(sparse, expected) < 0.04, name
    paged = tiny.scored_logits(folders["w8a8-sparse70"], tokens, kernel="sparse")
    assert tiny.relative_error(paged, expected) < 0.04

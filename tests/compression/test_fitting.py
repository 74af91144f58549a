import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.manifest import read_manifest
from ovbench.artifacts.variant import Variant
from ovbench.compression.fit.gptq import Gptq
from ovbench.compression.fit.grid import grid_of_groups, grid_of_rows, smoothing_factors
from ovbench.models.products import linear
from tests import tiny


def correlated(tokens=600, inputs=160):
    torch.manual_seed(0)
    mixed = torch.randn(tokens, 24) @ torch.randn(24, inputs) / 5 + 0.3 * torch.randn(tokens, inputs)
    return mixed * torch.rand(inputs).mul(3).exp()


def decoded(encoded):
    codes = encoded.values.astype("f")
    if encoded.element_type == "i4":
        codes -= 16 * (codes > 7)
    return ((codes - (0 if encoded.zero_point is None else encoded.zero_point)) * encoded.scale).reshape(
        len(codes), -1
    )


@given(
    st.sampled_from(["u4", "i4", "u8", "i8"]),
    st.sampled_from([0, 1e-9, 1e-3, 1, 1e3]),
    st.sampled_from([-4, 0, 4]),
)
def test_the_stored_codes_are_the_fitted_weights_and_zero_is_exact(element_type, size, offset):
    torch.manual_seed(0)
    matrix = size * (torch.randn(9, 64) + offset) * (torch.rand(9, 64) > 0.3)
    grid = (
        grid_of_rows(matrix)
        if element_type == "i8"
        else grid_of_groups(matrix, torch.ones(64), 32, element_type)
    )
    counts = grid.nearest(matrix)
    np.testing.assert_array_equal(decoded(grid.encode(counts)), grid.weights(counts))
    assert not grid.weights(counts)[matrix == 0].any()
    assert (grid.weights(counts) - matrix).norm() <= 0.11 * matrix.norm() + 1e-7


def test_gptq_is_the_surgeons_update_one_input_at_a_time():
    x = correlated()
    matrix, is_kept = torch.randn(8, 160), torch.rand(8, 160) > 0.2
    matrix *= is_kept
    gptq = Gptq.of_hessian(x, 0.05 * x.square().sum(0))
    grid = grid_of_groups(matrix, gptq.importance, 32, "u4")
    found = grid.weights(gptq.round(matrix, grid))

    hessian, expected = (x.t() @ x).double(), matrix.double()
    hessian += 0.05 * hessian.diagonal().diag()
    left = hessian.diagonal().argsort(descending=True).tolist()
    while left:
        inverse, first = torch.linalg.inv(hessian[left][:, left]), left[0]
        target = grid.weights(grid.nearest(expected.float()))[:, first] * is_kept[:, first]
        expected[:, left] -= torch.outer(expected[:, first] - target, inverse[0] / inverse[0, 0])
        left.pop(0)
    assert torch.isclose(found, expected.float(), atol=1e-4).all(dim=1).sum() >= 7  # A tie can tip a row.
    assert not found[~is_kept].any()
    nearest = grid.weights(grid.nearest(matrix)) * is_kept
    assert ((found - matrix) @ x.t()).norm() < 0.6 * ((nearest - matrix) @ x.t()).norm()


def rounded(matrix, gptq, factors=1):
    grid = grid_of_groups(matrix / factors, gptq.importance, 32, "u4")
    return grid.weights(gptq.round(matrix / factors, grid)) * factors


def test_the_main_directions_of_some_tokens_serve_for_others():
    x, matrix = correlated(3000), torch.randn(32, 160)
    found = rounded(matrix, Gptq.of(x[:1500].clone(), torch.zeros(1500, dtype=bool), 0.05))
    best = rounded(matrix, Gptq.of_hessian(x[1500:], 0.05 * x[1500:].square().sum(0)))
    grid = grid_of_groups(matrix, x.square().sum(0), 32, "u4")
    errors = [
        ((weights - matrix) @ x[1500:].t()).norm()
        for weights in (found, best, grid.weights(grid.nearest(matrix)))
    ]
    assert errors[0] < 1.2 * errors[1] and errors[0] < 0.6 * errors[2]


def test_the_first_token_of_a_window_keeps_its_outputs():
    x, matrix = correlated(), torch.randn(32, 160)
    x[::300] = torch.randn(160) * x.std(0)
    errors = [
        ((rounded(matrix, Gptq.of(x.clone(), is_first, 0.7)) - matrix) @ x[0]).norm()
        for is_first in (torch.arange(600) % 300 == 0, torch.zeros(600, dtype=bool))
    ]
    assert errors[0] < 0.3 * errors[1]


def test_smoothing_saves_the_tiny_weights_of_huge_inputs():
    torch.manual_seed(0)
    sizes = torch.ones(160).index_fill_(0, torch.arange(0, 160, 20), 30)
    x, matrix = torch.randn(600, 160) * sizes, torch.randn(32, 160) / sizes
    gptq = Gptq.of(x.clone(), torch.zeros(600, dtype=bool), 0.7)
    factors = smoothing_factors([matrix], gptq.importance)
    plain, smoothed = rounded(matrix, gptq), rounded(matrix, gptq.smoothed(factors), factors)
    assert ((smoothed - matrix) @ x.t()).norm() < 0.5 * ((plain - matrix) @ x.t()).norm()


def test_a_layer_has_the_gradients_of_pytorchs():
    given = [
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 5), (4, 5), (4,))
    ]
    assert torch.allclose(linear(*given), torch.nn.functional.linear(*given))
    assert torch.autograd.gradcheck(linear, given)


@pytest.fixture(scope="module")
def even(once, built):
    """One layer has a large effect, and so needs 8 bits more than the others."""

    def roughen(model):
        model.model.layers[1].self_attn.v_proj.weight *= 4

    def fill(root):
        sizes = {"hidden_size": 192, "intermediate_size": 320, "num_key_value_heads": 2}
        source = tiny.make_checkpoint(root / "Even", "llama", roughen, sizes)
        (root / "nearest.yaml").write_text("quantize: {scheme: int4}")
        recipes = [root / "nearest.yaml", "w4a8", "w4a8-2of4", "w4a8-sparse50", "w4a8-sparse50-distill"]
        budget = {"calibration.samples": 24, "distill.steps": 3}
        built.compress(recipes, source, budget, out=root)

    return once("even", fill)


def error_of(even, name, kernel="stock"):
    tokens, graphs = (
        tiny.some_tokens(4, 40),
        GraphSet.open(Variant.open(even / "even" / name), kernel, None, even),
    )
    found = tiny.openvino_logits(graphs.graph("stored").xml, tokens, 40, graphs.library)
    return tiny.relative_error(found, tiny.torch_logits(even / "Even", tokens))


def test_w4a8_beats_nearest_rounding_and_spends_its_bits_where_they_tell(even):
    assert error_of(even, "w4a8") < 0.9 * error_of(even, "nearest")
    assert error_of(even, "w4a8", "packed") == pytest.approx(error_of(even, "w4a8"), rel=0.1)
    layers = [layer for layer in read_manifest(even / "even/w4a8").audit.layers if not layer.is_head]
    types = {layer.name.removeprefix("model.layers."): layer.weight_type for layer in layers}
    assert (types["1.self_attn.o_proj"], types["1.self_attn.q_proj"]) == ("i8", "u4")
    assert {layer.weight_type for layer in layers} == {"u4", "u8", "i8"}
    graphs = GraphSet.open(Variant.open(even / "even/w4a8"), "packed", None, even)
    assert set(graphs.our_kernel.packing.formats) == {"int4", "int5", "int8"}
    stored = graphs.graph("stored").constants
    # A packed layer also has a header, a factor for each input, and a scale and a bias for each row.
    spent = sum(
        stored[f"{layer.name}/packed"].size - 64 - 8 * layer.shape[0] - 4 * layer.shape[1] for layer in layers
    )
    assert 4.55 < 8 * spent / sum(layer.parameters for layer in layers) <= 4.7


@pytest.mark.parametrize(
    ("name", "kernel", "form"),
    [
        ("w4a8-2of4", "sparse", "2:4"),
        ("w4a8-sparse50", "packed", "int4"),
        ("w4a8-sparse50-distill", "packed", "int4"),
    ],
)
def test_pruned_weights_are_zeros_in_the_ir(even, name, kernel, form):
    assert 0.5 <= read_manifest(even / "even" / name).audit.sparsity < 0.56
    assert (
        GraphSet.open(Variant.open(even / "even" / name), kernel, None, even).our_kernel.packing.formats[form]
        > 5e5
    )
    assert error_of(even, name, kernel) == pytest.approx(error_of(even, name), rel=0.05)


def test_a_budget_below_the_groups_own_bits_is_refused(even, built, tmp_path):
    with pytest.raises(ovbench.InputError, match=r"alone take 4\.\d+ bits"):
        built.compress("w4a8", even / "Even", {"quantize.bits": 4.1}, out=tmp_path)


def test_a_fitted_head_withstands_huge_inputs_and_still_serves_as_the_embedding(built, tmp_path):
    def spike(model):
        model.transformer.ln_f.bias[5] = 150

    source = tiny.make_checkpoint(tmp_path / "Even", "gpt2", spike, {"n_embd": 256, "n_layer": 1})
    for name, head in (("fitted", "true"), ("plain", "false")):
        built.compress("w4a8", source, {"quantize.head": head, "quantize.bits": 9}, out=tmp_path, name=name)
    tokens, errors = tiny.some_tokens(4, 40), {}
    for name, kernel in itertools.product(("fitted", "plain"), ("stock", "packed")):
        graphs = GraphSet.open(Variant.open(tmp_path / "even" / name), kernel, None, tmp_path)
        found = tiny.openvino_logits(graphs.graph("stored").xml, tokens, 40, graphs.library)
        errors[name, kernel] = (found - tiny.torch_logits(source, tokens)).std()
        assert (
            graphs.graph("stored").bin.stat().st_size
            < 1.2 * Variant.open(tmp_path / "even/plain").ir.bin.stat().st_size
        )
    assert all(errors["fitted", kernel] < 0.6 * errors["plain", kernel] for kernel in ("stock", "packed"))

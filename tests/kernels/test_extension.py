import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ovbench.compression.prune import masks
from ovbench.kernels.build import kernel_library
from ovbench.kernels.extension import Extension
from ovbench.kernels.rewrite import read_int8_layer, swap_in
from ovbench.runtime.loading import make_core
from tests import tiny

F32 = {"INFERENCE_PRECISION_HINT": "f32"}


@pytest.fixture(scope="module")
def extension():
    return Extension(kernel_library())


def random_weights(random, shape, zeros, largest=63):
    return (random.integers(-largest - 1, largest + 1, shape) * (random.random(shape) >= zeros)).astype("i1")


def model_of(extension, packed, rows, inputs, element_type=ov.Type.f32):
    x = ops.parameter([-1, -1, inputs], np.float32)
    typed = ops.convert(x, element_type).output(0)
    operation = extension.linear(typed, [ops.constant(matrix) for matrix in packed], rows)
    return ov.Model([ops.convert(output, np.float32) for output in operation.outputs()], [x])


def infer(model, x, settings=F32):
    return ov.Core().compile_model(model, "CPU", settings)(x).to_tuple()


@given(
    rows=st.integers(1, 50),
    inputs=st.integers(1, 530),
    zeros=st.sampled_from([0, 0.3, 0.7, 0.97, 1]),
    largest=st.sampled_from([63, 127]),
)
def test_any_matrix_comes_back_exactly(extension, rows, inputs, zeros, largest):
    weights = random_weights(np.random.default_rng([rows, inputs]), (rows, inputs), zeros, largest)
    model = model_of(extension, [extension.pack(weights, 1.0)], [rows], inputs)
    (y,) = infer(model, 127 * np.eye(inputs, dtype="f")[None])
    np.testing.assert_array_equal(y[0].T, 127.0 * weights)


@pytest.mark.parametrize(
    ("keep", "most_bytes"),
    [
        (lambda saliency: masks.keep_windowed(saliency, 0.7), 0.48),
        (lambda saliency: masks.keep_n_of_m(saliency, 2, 4), 0.79),
        (lambda saliency: saliency > 0.7, 0.67),
        # Rows of unequal density pack this well only once they are sorted.
        (lambda saliency: saliency > 0.45 + 0.5 * torch.rand(len(saliency), 1), 0.68),
    ],
)
def test_bytes_a_weight(extension, keep, most_bytes):
    torch.manual_seed(0)
    weights = keep(torch.rand(1024, 2048)).numpy().astype("i1")
    assert extension.pack(weights, 1.0).nbytes <= most_bytes * weights.size


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("element_type", [ov.Type.f32, ov.Type.bf16, ov.Type.f16], ids=str)
def test_fused_projections_with_bias_smoothing_and_batches(extension, element_type, precision):
    random = np.random.default_rng(0)
    multipliers, x = random.uniform(0.5, 2, 600), random.standard_normal((3, 5, 600), "f")
    layers = [
        (
            random_weights(random, (rows, 600), 0.7, largest),
            random.uniform(0.001, 0.002, rows),
            random.random(rows),
        )
        for rows, largest in ((48, 63), (21, 127))
    ]
    packed = [extension.pack(*layer, multipliers) for layer in layers]
    model = model_of(extension, packed, [48, 21], 600, element_type)
    evaluated = [ov.Tensor(ov.Type.f32, [3, 5, rows]) for rows in (48, 21)]
    assert model.evaluate(evaluated, [ov.Tensor(x)])  # The plugin may widen 16-bit types; this does not.
    compiled = infer(model, x, {"INFERENCE_PRECISION_HINT": precision})
    for (weights, scales, biases), direct, y in zip(layers, evaluated, compiled, strict=True):
        expected = (x * multipliers) @ weights.T * scales + biases
        assert tiny.relative_error(y, expected) < 0.012
        assert tiny.relative_error(direct.data, expected) < 0.012


def test_an_outlier_coarsens_only_its_own_token_and_group(extension):
    random = np.random.default_rng(0)
    weights, x = random_weights(random, (32, 1024), 0.7), random.standard_normal((1, 2, 1024), "f")
    weights[:, :256] = 0
    x[0, 0, 7] = 1e4
    (y,) = infer(model_of(extension, [extension.pack(weights, 1.0)], [32], 1024), x)
    assert tiny.relative_error(y, x @ weights.T) < 0.01


def test_a_damaged_or_mismatched_file_is_refused_on_loading(extension, tmp_path):
    packed = extension.pack(random_weights(np.random.default_rng(0), (32, 64), 0.7), 1.0)
    xml = tmp_path / "model.xml"
    ov.save_model(model_of(extension, [packed], [32], 64), xml, compress_to_fp16=False)
    core, graph = make_core(kernel_library()), xml.read_text()
    assert core.read_model(xml).output(0).partial_shape[2] == 32
    xml.write_text(graph.replace('rows="32"', 'rows="48"'))
    with pytest.raises(RuntimeError, match="another shape"):
        core.read_model(xml)
    xml.write_text(graph)
    packed[-9] ^= 1
    packed.tofile(xml.with_suffix(".bin"))
    with pytest.raises(RuntimeError, match="damaged"):
        core.read_model(xml)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("zeros", "groups", "swapped"), [(0.8, 1, True), (0.45, 1, False), (0.8, 256, False)]
)
def test_layers_of_other_exporters_are_swapped_only_when_right_and_faster(
    extension, transposed, zeros, groups, swapped
):
    random = np.random.default_rng(0)
    zero_points = random.integers(100, 150, (256, 1))
    codes = (random_weights(random, (256, 256), zeros) + zero_points).astype("u1")
    parts = [codes, zero_points.astype("u1"), random.uniform(0.01, 0.02, (256, groups)).astype("f2")]
    stored, zero, scale = (
        ops.constant(np.ascontiguousarray(part.T) if transposed else part) for part in parts
    )
    weights = ops.multiply(ops.subtract(ops.convert(stored, "f16"), ops.convert(zero, "f16")), scale)
    source = ops.parameter([-1, 256], np.float32)
    matmul = ops.matmul(source, ops.convert(weights, "f32"), False, not transposed)
    model = ov.Model([ops.add(matmul, random.standard_normal((1, 256), "f"))], [source])
    x = random.standard_normal((3, 256), "f")
    (expected,) = infer(model, x)
    layer = read_int8_layer(matmul)
    packed = layer.pack_if_faster(extension, stored.data) if layer else None
    assert (packed is not None) == swapped
    if swapped:
        swap_in(model, [layer.swap], extension, lambda _: ops.constant(packed))
        assert not {"MatMul", "Add"} & {node.get_type_name() for node in model.get_ops()}
        assert tiny.relative_error(infer(model, x)[0], expected) < 0.015

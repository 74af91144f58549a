import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ovbench.artifacts.ir_writer import ELEMENT_TYPES, pack_codes
from ovbench.artifacts.kernels.build import kernel_library
from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.layers import read_layer
from ovbench.artifacts.kernels.rewrite import swap_in
from ovbench.artifacts.kernels.weights import Integers
from ovbench.artifacts.loading import make_core
from ovbench.compression.prune import masks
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
    model = model_of(extension, [extension.pack_windowed(weights, 1.0)], [rows], inputs)
    (y,) = infer(model, 127 * np.eye(inputs, dtype="f")[None])
    np.testing.assert_array_equal(y[0].T, 127.0 * weights)


def random_integers(random, rows, groups, length, bits, two_of_four=False, scale_type="f2"):
    zero_points = random.integers(0, 2**bits, (rows, groups, 1), np.uint8)
    codes = random.integers(0, 2**bits, (rows, groups, length), np.uint8)
    if two_of_four:
        ranks = random.random((rows, groups, -(-length // 4), 4)).argsort().reshape(rows, groups, -1)
        codes = np.where(ranks[..., :length] < 2, codes, zero_points)
    scales = random.uniform(-0.02, 0.02, (rows, groups)).astype(scale_type).astype("f")
    weights = ((codes.astype("f") - zero_points) * scales[..., None]).reshape(rows, -1)
    return Integers(codes.reshape(rows, -1), zero_points[..., 0], scales, bits), weights


@given(
    rows=st.integers(1, 50),
    shape=st.tuples(st.just(1), st.integers(1, 300))
    | st.tuples(st.integers(2, 3), st.sampled_from([32, 64, 96, 128, 256])),
    form=st.sampled_from([(4, False), (4, True), (8, False)]),
    scale_type=st.sampled_from(["f2", "f4"]),
)
def test_any_grouped_matrix_comes_back_exactly(extension, rows, shape, form, scale_type):
    random = np.random.default_rng([rows, *shape])
    integers, weights = random_integers(random, rows, *shape, *form, scale_type)
    packed, inputs = extension.pack_grouped(integers, skips_zeros=form[1]), weights.shape[1]
    assert extension.format_of(packed) == ("2:4" if form[1] else f"int{form[0]}")
    (y,) = infer(model_of(extension, [packed], [rows], inputs), 127 * np.eye(inputs, dtype="f")[None])
    np.testing.assert_allclose(y[0].T, 127 * weights, rtol=3e-7)


@given(
    rows=st.integers(1, 50), groups=st.integers(2, 5), bits=st.sampled_from([4, 5]), in_scales=st.booleans()
)
def test_five_bits_and_zero_points_in_the_scales_come_back_exactly(extension, rows, groups, bits, in_scales):
    integers, _ = random_integers(np.random.default_rng([rows, groups]), rows + 1, groups, 64, bits)
    scales = integers.scales.astype("f2")
    if in_scales:
        scales = (scales.view("u2") >> bits << bits | integers.zero_points).view("f2")
    integers = Integers(integers.codes, integers.zero_points, scales.astype("f"), 4 if bits == 4 else 8)
    weights, packed = (
        integers.centred() * integers.scales.repeat(64, axis=1),
        extension.pack_grouped(integers),
    )
    assert extension.format_of(packed) == f"int{bits}"
    (y,) = infer(
        model_of(extension, [packed], [rows + 1], 64 * groups), 127 * np.eye(64 * groups, dtype="f")[None]
    )
    np.testing.assert_allclose(y[0].T, 127 * weights, rtol=3e-7)


@pytest.mark.parametrize(("two_of_four", "name", "bits"), [(False, "int4", 4.4), (True, "2:4", 3.4)])
def test_zeros_are_skipped_only_in_the_pattern(extension, two_of_four, name, bits):
    integers, weights = random_integers(np.random.default_rng(0), 2048, 64, 64, 4, two_of_four)
    packed = extension.pack_grouped(integers, skips_zeros=True)
    assert (extension.format_of(packed), round(8 * packed.nbytes / weights.size, 1)) == (name, bits)


def test_the_rows_of_a_packed_matrix_are_its_weights(extension):
    integers, weights = random_integers(np.random.default_rng(0), 37, 1, 150, 8)
    tokens = ops.parameter([-1, -1], np.int64)
    rows = extension.rows(tokens.output(0), ops.constant(extension.pack_grouped(integers)), 150)
    (found,) = infer(ov.Model([rows], [tokens]), np.array([[36, 0, 17], [16, 37, 2**20]]))
    np.testing.assert_array_equal(found.reshape(6, -1), [*weights[[36, 0, 17, 16]], *np.zeros((2, 150))])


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
    assert extension.pack_windowed(weights, 1.0).nbytes <= most_bytes * weights.size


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
    packed = [extension.pack_windowed(*layer, multipliers) for layer in layers]
    model = model_of(extension, packed, [48, 21], 600, element_type)
    evaluated = [ov.Tensor(ov.Type.f32, [3, 5, rows]) for rows in (48, 21)]
    assert model.evaluate(evaluated, [ov.Tensor(x)])  # The plugin may widen 16-bit types; this does not.
    compiled = infer(model, x, {"INFERENCE_PRECISION_HINT": precision})
    for (weights, scales, biases), direct, y in zip(layers, evaluated, compiled, strict=True):
        expected = (x * multipliers) @ weights.T * scales + biases
        assert tiny.relative_error(y, expected) < 0.012
        assert tiny.relative_error(direct.data, expected) < 0.012


@pytest.mark.parametrize("tokens", [1, 19, 600])
def test_a_swiglu_network_in_one_operation_equals_its_parts(extension, tokens):
    random, x = np.random.default_rng(0), ops.parameter([-1, 96], np.float32)
    shapes = ((160, 3, 32), (160, 1, 96), (40, 5, 32))
    gate, up, down = (
        ops.constant(extension.pack_grouped(random_integers(random, *shape, 4)[0])) for shape in shapes
    )
    gates, ups = extension.linear(x.output(0), [gate, up], [160, 160]).outputs()
    apart = extension.linear(ops.multiply(ops.swish(gates), ups).output(0), [down], [40])
    fused = extension.linear(x.output(0), [gate, up, down], [160, 160, 40], gated=True)
    # The last tokens are large enough for exp to overflow.
    given = random.standard_normal((tokens, 96), "f") * np.geomspace(1, 1000, tokens, dtype="f")[:, None]
    expected, found = infer(ov.Model([apart, fused], [x]), given)
    errors = [tiny.relative_error(*pair) for pair in zip(found, expected, strict=True)]
    assert np.median(errors) < 1e-6 and max(errors) < 0.005  # A last bit can tip one rounding to int8.


def test_a_chain_of_stages_equals_numpy_past_one_piece_of_tokens(extension):
    random, tokens = np.random.default_rng(0), 530
    (first, one), (second, other) = (random_integers(random, rows, 2, 32, 4) for rows in (64, 48))
    given = [
        random.standard_normal(shape, "f")
        for shape in ((tokens, 64), (tokens, 64), 64, (tokens, 16), (tokens, 16))
    ]
    x, residual, gamma, cos, sin = given
    given[3:] = [np.vstack([cos, sin])]
    ports = [ops.parameter(list(array.shape), np.float32) for array in given]
    matrices = [ops.constant(extension.pack_grouped(integers)) for integers in (first, second)]
    plan = {
        "rows": [64, 48],
        "matrices": [1, 1],
        "gated": [0, 0],
        "epsilons": [-1.0, 0.5],
        "adding": 1,
        "rotated": 1,
    }
    inputs, packed = ([node.output(0) for node in nodes] for nodes in (ports, matrices))
    operation = extension.stages(inputs, packed, plan)
    found_stream, found = infer(ov.Model(operation.outputs(), ports), given)
    stream = residual + x @ one.T
    heads = ((gamma * stream / np.sqrt((stream**2).mean(1, keepdims=True) + 0.5)) @ other.T).reshape(
        tokens, 3, 16
    )
    rotated = heads * cos[:, None] + np.concatenate([-heads[..., 8:], heads[..., :8]], 2) * sin[:, None]
    for ours, expected in ((found_stream, stream), (found, rotated.reshape(tokens, 48))):
        assert max(map(tiny.relative_error, ours, expected)) < 0.04
    with pytest.raises(RuntimeError, match="fit together"):
        extension.stages(inputs[:2], packed, plan)


def test_an_outlier_coarsens_only_its_own_token_and_group(extension):
    random = np.random.default_rng(0)
    weights, x = random_weights(random, (32, 1024), 0.7), random.standard_normal((1, 2, 1024), "f")
    weights[:, :256] = 0
    x[0, 0, 7] = 1e4
    (y,) = infer(model_of(extension, [extension.pack_windowed(weights, 1.0)], [32], 1024), x)
    assert tiny.relative_error(y, x @ weights.T) < 0.01


def test_a_damaged_or_mismatched_file_is_refused_on_loading(extension, tmp_path):
    packed = extension.pack_windowed(random_weights(np.random.default_rng(0), (32, 64), 0.7), 1.0)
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


def constant(codes, element_type):
    kind = ELEMENT_TYPES[element_type]
    tensor = ov.Tensor(kind, list(codes.shape))
    tensor.data.view("u1").reshape(-1)[:] = pack_codes(codes, kind.bitwidth).ravel()
    return ops.constant(tensor)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("element_type", "length", "zeros", "form"),
    [
        ("u8", 256, 0.8, "windowed"),
        ("u8", 256, 0.45, "int8"),
        ("i8", 64, 0.8, "int8"),
        ("u4", 32, 0, "int4"),
        ("i4", 128, 0.8, "int4"),
        ("i4", 256, 0, "int4"),
        ("u4", 16, 0, None),
        ("u8", 1, 0.8, None),
    ],
)
def test_layers_of_other_exporters_get_the_right_format(
    extension, transposed, element_type, length, zeros, form
):
    random, levels = np.random.default_rng(0), 2 ** int(element_type[1])
    shape = (256, 256) if length in (1, 256) else (256, 256 // length, length)
    grouped = (256, 256) if length == 1 else (*shape[:-1], 1)
    zero_points = random.integers(-2, 3, grouped) + levels // 2 * (element_type[0] == "u")
    centred = random_weights(random, shape, zeros, levels // 4)
    parts = [(array % levels).astype("u1") for array in (centred + zero_points, zero_points)]
    parts.append(random.uniform(0.01, 0.02, grouped).astype("f2"))
    codes, zero, scale = (np.moveaxis(part, 0, -1).copy() if transposed else part for part in parts)
    stored, zero = (ops.convert(constant(part, element_type), "f16") for part in (codes, zero))
    weights = ops.multiply(ops.subtract(stored, zero), ops.constant(scale))
    weights = ops.reshape(weights, [256, 256], False) if len(shape) == 3 else weights
    source, biases = ops.parameter([-1, 256], np.float32), random.standard_normal((1, 256), "f")
    matmul = ops.matmul(source, ops.convert(weights, "f32"), False, not transposed)
    model, layer = ov.Model([ops.add(matmul, biases)], [source]), read_layer(matmul)
    packed = layer.pack(extension, codes, skips_zeros=True) if layer else None
    assert (packed and packed.format) == form
    if packed:
        swap_in(model, [layer.swap], extension, lambda _: ops.constant(packed.content))
        assert not {"MatMul", "Add"} & {node.get_type_name() for node in model.get_ops()}
        x = random.standard_normal((3, 256), "f")
        expected = x @ (centred * parts[2].astype("f")).reshape(256, 256).T + biases
        assert tiny.relative_error(infer(model, x)[0], expected) < 0.015

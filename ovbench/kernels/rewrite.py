"""Reads an int8 linear layer out of a graph, and puts the sparse operation in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovbench.kernels.extension import Extension

# Decoding is bound by bytes read, and the kernel's arithmetic breaks even at about the same size.
_MOST_BYTES_A_WEIGHT = 0.9
_BYTES_A_KEPT_WEIGHT = 1.5
_FIXED_BYTES = 1536  # The header, and the padding of the sections.


@dataclass(frozen=True)
class Swap:
    """A MatMul, and the neighbours that the packed matrix takes over from it."""

    name: str
    rows: int
    nodes_before: int  # Its quantizer, and SmoothQuant's factors before that.
    has_bias: bool


@dataclass(frozen=True)
class Int8Layer:
    swap: Swap
    transposed: bool
    zero_points: np.ndarray
    scales: np.ndarray
    biases: np.ndarray | float
    multipliers: np.ndarray | float
    shift: float  # What the quantizer, which the kernel replaces, adds to every input.

    def pack_if_faster(self, extension: Extension, codes: np.ndarray) -> np.ndarray | None:
        weights = codes.T if self.transposed else codes
        if weights.dtype != np.int8 or self.zero_points.any():
            weights = weights.astype(np.int16) - self.zero_points.astype(np.int16).reshape(-1, 1)
            if weights.min() < -128 or weights.max() > 127:
                return None
        allowed = _MOST_BYTES_A_WEIGHT * weights.size
        if _BYTES_A_KEPT_WEIGHT * np.count_nonzero(weights) > allowed:
            return None
        biases = self.biases + self.shift * weights.sum(axis=1, dtype=np.int32) * self.scales
        packed = extension.pack(weights.astype(np.int8, copy=False), self.scales, biases, self.multipliers)
        vectors = 4 * (3 * weights.shape[0] + weights.shape[1])  # The dense layer reads such too.
        return packed if packed.nbytes <= allowed + vectors + _FIXED_BYTES else None


def read_int8_layer(matmul: ov.Node) -> Int8Layer | None:
    """None unless the weights are 8-bit integers with at most one scale and zero point for each output."""
    if matmul.get_type_name() != "MatMul" or matmul.get_attributes()["transpose_a"]:
        return None
    transposed = not matmul.get_attributes()["transpose_b"]
    operands = {"Multiply": np.ones(1), "Subtract": np.zeros(1)}
    node = _unconverted(_source(matmul, 1))
    for operation in operands:
        if node.get_type_name() == operation:
            operand = _vector(node, along=-1 if transposed else -2)
            if operand is None:
                return None
            operands[operation], node = operand, _unconverted(_source(node, 0))
    is_int8 = node.get_output_element_type(0) in (ov.Type.i8, ov.Type.u8)
    if node.get_type_name() != "Constant" or not is_int8 or len(node.get_output_shape(0)) != 2:
        return None
    if (operands["Subtract"] % 1).any():
        return None

    nodes_before, multipliers = 0, None
    shift = _shift_of(quantizer := _source(matmul, 0))
    if shift is not None:
        before = _source(quantizer, 0)
        # Any other Multiply may end a norm, which OpenVINO fuses.
        if before.get_type_name() == "Multiply" and "smooth" in before.get_friendly_name():
            multipliers = _vector(before, along=-1)
        nodes_before = 1 if multipliers is None else 2
    readers = _readers(matmul)
    is_added = len(readers) == 1 and readers[0].get_type_name() == "Add"
    biases = _vector(readers[0], along=-1) if is_added else None
    rows = node.get_output_shape(0)[1 if transposed else 0]
    return Int8Layer(
        Swap(matmul.get_friendly_name(), rows, nodes_before, biases is not None),
        transposed,
        operands["Subtract"],
        operands["Multiply"],
        0.0 if biases is None else biases,
        1.0 if multipliers is None else multipliers,
        shift or 0.0,
    )


def swap_in(
    model: ov.Model, swaps: Sequence[Swap], extension: Extension, packed: Callable[[Swap], ov.Node]
) -> dict[str, list[str]]:
    """Layers that read one tensor become one operation. Returns the layers of each new operation."""
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    sharing: dict[tuple[str, int], list[Swap]] = {}
    for swap in swaps:
        x = nodes[swap.name].input_value(0)
        sharing.setdefault((x.get_node().get_friendly_name(), x.get_index()), []).append(swap)
    operations = {}
    for group in sharing.values():
        x = nodes[group[0].name].input_value(0)
        for _ in range(group[0].nodes_before):
            x = x.get_node().input_value(0)
        operation = extension.linear(x, [packed(swap) for swap in group], [swap.rows for swap in group])
        operation.set_friendly_name(f"{group[0].name}/sparse")
        operations[operation.get_friendly_name()] = [swap.name for swap in group]
        for swap, output in zip(group, operation.outputs(), strict=True):
            last = _readers(nodes[swap.name])[0] if swap.has_bias else nodes[swap.name]
            for target in last.output(0).get_target_inputs():
                target.replace_source_output(output)
    model.validate_nodes_and_infer_types()
    return operations


def _shift_of(node: ov.Node) -> float | None:
    """None unless the node is a quantizer that only rounds and shifts."""
    if node.get_type_name() != "FakeQuantize":
        return None
    bounds = [bound for index in range(1, 5) if (bound := _values(_source(node, index))) is not None]
    if len(bounds) < 4:
        return None
    shift = bounds[2] - bounds[0]
    is_even = np.ptp(shift) == 0 and np.allclose(
        bounds[1] - bounds[0], bounds[3] - bounds[2], rtol=1e-5, atol=0
    )
    return float(shift.max()) if is_even else None


def _vector(node: ov.Node, along: int) -> np.ndarray | None:
    """The node's second operand, if it is a constant that varies along that axis at most."""
    values = _values(_source(node, 1))
    if values is None or values.size not in (1, (1, 1, *values.shape)[along]):
        return None
    return values.ravel() if values.ndim <= len(node.get_input_partial_shape(0)) else None


def _values(node: ov.Node) -> np.ndarray | None:
    node = _unconverted(node)
    return node.get_data(dtype=np.float32, copy=True) if node.get_type_name() == "Constant" else None


def _unconverted(node: ov.Node) -> ov.Node:
    while node.get_type_name() == "Convert":
        node = _source(node, 0)
    return node


def _source(node: ov.Node, index: int) -> ov.Node:
    return node.input_value(index).get_node()


def _readers(node: ov.Node) -> list[ov.Node]:
    return [target.get_node() for target in node.output(0).get_target_inputs()]

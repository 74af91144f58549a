"""A linear layer with integer weights: what the kernel takes over from the graph, and in which format."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import openvino as ov

from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.weights import (
    Decompression,
    Integers,
    read_decompression,
    readers,
    source,
    values,
)

# Decoding is bound by bytes read, and the windowed format's arithmetic breaks even at about the same size.
_MOST_BYTES_A_WEIGHT = 0.9
_BYTES_A_KEPT_WEIGHT = 1.5
_LINE = 64
_FIXED_BYTES = 1536  # The header, and the padding of the sections.


@dataclass(frozen=True)
class Swap:
    """A MatMul, and the neighbours that the packed matrix takes over from it."""

    name: str
    rows: int
    nodes_before: int  # Its quantizer, and the factors of SmoothQuant or AWQ before that.
    has_bias: bool
    expert_sizes: tuple[int, ...] = ()  # Of their packed matrices, once that is known.


class Packed(NamedTuple):
    content: np.ndarray
    format: str
    expert_sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layer:
    swap: Swap
    weights: Decompression
    biases: np.ndarray | float
    multipliers: np.ndarray | float
    shift: float  # What the quantizer, which the kernel replaces, adds to every input.

    def pack(self, extension: Extension, stored: np.ndarray, *, skips_zeros: bool) -> Packed:
        """In the format that is the fastest for these weights."""
        integers = self.weights.integers(stored)
        if not (count := self.weights.experts):
            return self._pack(extension, integers, skips_zeros)
        parts = (np.split(array, count) for array in (integers.codes, integers.zero_points, integers.scales))
        each = [
            self._pack(extension, Integers(codes, zeros, scales, integers.bits), skips_zeros)
            for codes, zeros, scales in zip(*parts, strict=True)
        ]
        lines = np.concatenate(
            [np.pad(weights.content, (0, -weights.content.size % _LINE)) for weights in each]
        )
        return Packed(
            lines,
            statistics.mode(weights.format for weights in each),
            tuple(weights.content.size for weights in each),
        )

    def _pack(self, extension: Extension, integers: Integers, skips_zeros: bool) -> Packed:
        biases = self.biases + self.shift * integers.row_sums() if self.shift else self.biases
        content = self._windowed(extension, integers, biases) if skips_zeros else None
        if content is None:
            content = extension.pack_grouped(integers, biases, self.multipliers, skips_zeros=skips_zeros)
        return Packed(content, extension.format_of(content))

    def _windowed(
        self, extension: Extension, integers: Integers, biases: np.ndarray | float
    ) -> np.ndarray | None:
        (rows, inputs), allowed = integers.codes.shape, _MOST_BYTES_A_WEIGHT * integers.codes.size
        if integers.bits != 8 or integers.scales.size != rows:
            return None
        if _BYTES_A_KEPT_WEIGHT * np.count_nonzero(integers.codes != integers.zero_points) > allowed:
            return None
        centred = integers.centred()
        if centred.min() < -128 or centred.max() > 127:
            return None
        packed = extension.pack_windowed(centred.astype(np.int8), integers.scales, biases, self.multipliers)
        vectors = 4 * (3 * rows + inputs)  # The dense layer reads such too.
        return packed if packed.nbytes <= allowed + vectors + _FIXED_BYTES else None


def read_layer(matmul: ov.Node) -> Layer | None:
    """None unless the kernel has a format for its weights."""
    if matmul.get_type_name() == "GroupedMatMul":
        if matmul.get_input_size() < 3 or not (stack := read_decompression(matmul.input_value(1))):
            return None
        return Layer(
            Swap(matmul.get_friendly_name(), len(stack.scales) // stack.experts, 0, False),
            stack,
            0.0,
            1.0,
            0.0,
        )
    if matmul.get_type_name() != "MatMul" or matmul.get_attributes()["transpose_a"]:
        return None
    weights = read_decompression(matmul.input_value(1), transposed=not matmul.get_attributes()["transpose_b"])
    if weights is None or weights.experts:
        return None
    before = source(matmul, 0)
    if (shift := _shift_of(before)) is not None:
        before = source(before, 0)
    # Any other Multiply may end a norm, which OpenVINO fuses.
    is_smoothing = before.get_type_name() == "Multiply" and "smooth" in before.get_friendly_name()
    multipliers = _vector(before) if is_smoothing else None
    after = readers(matmul)
    biases = _vector(after[0]) if len(after) == 1 and after[0].get_type_name() == "Add" else None
    nodes_before = (shift is not None) + (multipliers is not None)
    return Layer(
        Swap(matmul.get_friendly_name(), len(weights.scales), nodes_before, biases is not None),
        weights,
        0.0 if biases is None else biases,
        1.0 if multipliers is None else multipliers,
        shift or 0.0,
    )


def _shift_of(node: ov.Node) -> float | None:
    """None unless the node is a quantizer that only rounds and shifts."""
    if node.get_type_name() != "FakeQuantize":
        return None
    bounds = [bound for index in range(1, 5) if (bound := values(source(node, index))) is not None]
    if len(bounds) < 4:
        return None
    shift = bounds[2] - bounds[0]
    is_even = np.ptp(shift) == 0 and np.allclose(
        bounds[1] - bounds[0], bounds[3] - bounds[2], rtol=1e-5, atol=0
    )
    return float(shift.max()) if is_even else None


def _vector(node: ov.Node) -> np.ndarray | None:
    """The node's second operand, if it is a constant that varies along the last axis at most."""
    found = values(source(node, 1))
    if found is None or found.size != (1, *found.shape)[-1]:
        return None
    return found.ravel() if found.ndim <= len(node.get_input_partial_shape(0)) else None

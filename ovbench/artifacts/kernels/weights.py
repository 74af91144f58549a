"""Reads integer weights out of a graph, in the patterns that NNCF and ovbench write."""

from dataclasses import dataclass

import numpy as np
import openvino as ov

_BITS = {"i4": 4, "u4": 4, "i8": 8, "u8": 8}
_LEAST_GROUP = 32


@dataclass(frozen=True)
class Integers:
    """A matrix of `(codes - zero_points) * scales`, all unsigned."""

    codes: np.ndarray  # Rows by inputs.
    zero_points: np.ndarray  # This and the scales are rows by groups.
    scales: np.ndarray
    bits: int

    def centred(self) -> np.ndarray:
        """Without the scales."""
        grouped = self.codes.reshape(*self.scales.shape, -1)
        return np.subtract(grouped, self.zero_points[..., None], dtype=np.int16).reshape(self.codes.shape)

    def row_sums(self) -> np.ndarray:
        grouped = self.codes.reshape(*self.scales.shape, -1)
        sums = grouped.sum(axis=2, dtype=np.int32) - grouped.shape[2] * self.zero_points.astype(np.int32)
        return (sums * self.scales).sum(axis=1)


@dataclass(frozen=True)
class Decompression:
    """The way from a stored constant to a matrix of floats."""

    constant: ov.Node
    transposed: bool  # Its rows are the last axis.
    zero_points: np.ndarray  # Rows by groups, as for unsigned codes.
    scales: np.ndarray
    experts: int = 0  # If it has any, the rows of each follow those of the last.

    @property
    def name(self) -> str:
        return self.constant.get_friendly_name()

    def integers(self, stored: np.ndarray) -> Integers:
        """`stored` has the constant's codes, one to a byte."""
        kind = self.constant.get_element_type().get_type_name()
        codes = np.moveaxis(stored, -1, 0) if self.transposed else stored
        codes = codes.reshape(len(self.scales), -1).view(np.uint8) ^ np.uint8(_signed_offset(kind))
        return Integers(codes, self.zero_points, self.scales, _BITS[kind])


def read_decompression(weights: ov.Output, *, transposed: bool = False) -> Decompression | None:
    """None unless they are 4- or 8-bit integers, with a scale for each row or for groups of 32n inputs."""
    node = unconverted(weights.get_node())
    if node.get_type_name() == "Reshape":
        node = unconverted(source(node, 0))
    operands: dict[str, np.ndarray | None] = {"Multiply": np.ones(1), "Subtract": np.zeros(1)}
    for operation in operands:
        if node.get_type_name() == operation:
            operands[operation], node = values(source(node, 1)), unconverted(source(node, 0))
    kind, (scales, zero_points) = node.get_output_element_type(0).get_type_name(), operands.values()
    if node.get_type_name() != "Constant" or kind not in _BITS or scales is None or zero_points is None:
        return None
    shape, matrix, rows_axis = tuple(node.get_output_shape(0)), weights.get_partial_shape(), -transposed
    experts = shape[0] if len(matrix) == 3 and len(shape) > 2 and not transposed else 0
    if experts:
        scales, zero_points = (
            np.broadcast_to(array, (*shape[:-1], array.shape[-1])).reshape(
                experts * shape[1], *shape[2:-1], -1
            )
            for array in (scales, zero_points)
        )
        shape, matrix = (experts * shape[1], *shape[2:]), (experts * matrix[1].get_length(), matrix[2])
    if len(shape) not in (2, 3) or len(matrix) != 2 or matrix[rows_axis] != shape[rows_axis]:
        return None
    if len(shape) == 3 and shape[-1 - transposed] % _LEAST_GROUP and shape[1 - transposed] > 1:
        return None
    scales, zero_points = (_by_groups(array, shape, transposed) for array in (scales, zero_points))
    if scales is None or zero_points is None:
        return None
    zero_points = zero_points + _signed_offset(kind)
    if (zero_points != np.clip(zero_points.round(), 0, 2 ** _BITS[kind] - 1)).any():
        return None
    return Decompression(node, transposed, zero_points.astype(np.uint8), scales, experts)


def values(node: ov.Node) -> np.ndarray | None:
    node = unconverted(node)
    if node.get_type_name() != "Constant":
        return None
    return node.get_data(dtype=np.float32, copy=True).reshape(tuple(node.get_output_shape(0)))


def unconverted(node: ov.Node) -> ov.Node:
    while node.get_type_name() == "Convert":
        node = source(node, 0)
    return node


def source(node: ov.Node, index: int) -> ov.Node:
    return node.input_value(index).get_node()


def readers(node: ov.Node) -> list[ov.Node]:
    return [target.get_node() for target in node.output(0).get_target_inputs()]


def _signed_offset(kind: str) -> int:
    return 2 ** (_BITS[kind] - 1) if kind.startswith("i") else 0


def _by_groups(operand: np.ndarray, shape: tuple[int, ...], transposed: bool) -> np.ndarray | None:
    """Rows by groups, unless it varies within a group."""
    within = len(shape) - 1 - transposed
    if operand.ndim > len(shape) or ((1,) * len(shape) + operand.shape)[within - len(shape)] != 1:
        return None
    spread = np.broadcast_to(operand, (*shape[:within], 1, *shape[within + 1 :]))
    by_rows = np.moveaxis(spread, -1, 0) if transposed else spread
    return by_rows.reshape(len(by_rows), -1)

"""Finds norms, residuals and rotary positions in a graph, as transformers' models are traced."""

import math
from typing import NamedTuple

import openvino as ov

from ovbench.artifacts.kernels.weights import readers, source, values


class Norm(NamedTuple):
    x: ov.Output
    gamma: ov.Output
    epsilon: float
    nodes: tuple[ov.Node, ...]  # That read x.


class Rotation(NamedTuple):
    heads: ov.Output  # Batch, heads, tokens, and a head's values.
    rotated: ov.Output
    cos: ov.Output
    sin: ov.Output


def read_norm(normed: ov.Output) -> Norm | None:
    """gamma * (x * (1 / sqrt(mean(x ** 2) + epsilon)))"""
    outer, width = normed.get_node(), normed.get_partial_shape()[-1]
    if not _is(outer, "Multiply"):
        return None
    gamma, scaled = sorted(outer.input_values(), key=lambda value: value.get_partial_shape().is_dynamic)
    shape = gamma.get_partial_shape()
    if not (shape.is_static and len(shape) and width == shape[-1] == math.prod(shape.to_shape())):
        return None
    kinds = (("Multiply", 1), ("Divide", 1), ("Sqrt", 0), ("Add", 0), ("ReduceMean", 0), ("Power", 0))
    nodes, x = [], scaled
    for kind, index in kinds:
        if not _is(node := x.get_node(), kind):
            return None
        nodes.append(node)
        x = node.input_value(index)
    product, inverse, _, addition, mean, power = nodes
    constants = (_numbers(inverse, 0), _numbers(power, 1), _numbers(mean, 1))
    epsilon = _numbers(addition, 1)
    if product.input_value(0) != x or constants != ([1], [2], [-1]) or len(epsilon) != 1 or epsilon[0] < 0:
        return None
    return Norm(x, gamma, epsilon[0], (product, power))


def read_residual(linear: ov.Node) -> tuple[ov.Node | None, ov.Output | None]:
    """The addition that alone reads its one result, and what that is added to."""
    if linear.get_output_size() == 1 and (addition := _only_reader(linear, "Add")):
        others = [value for value in addition.input_values() if value != linear.output(0)]
        if others and others[0].get_partial_shape().same_scheme(linear.get_output_partial_shape(0)):
            return addition, others[0]
    return None, None


def read_rotation(result: ov.Output) -> Rotation | None:
    """heads * cos + concat(-heads[half:], heads[:half]) * sin, where nothing else reads the result."""
    targets = [target.get_node() for target in result.get_target_inputs()]
    if (
        len(targets) != 1
        or not _is(targets[0], "Reshape")
        or not (heads := _only_reader(targets[0], "Transpose"))
    ):
        return None
    size, users = heads.get_output_partial_shape(0)[-1], sorted(readers(heads), key=ov.Node.get_type_name)
    if [node.get_type_name() for node in users] != ["Multiply", "Slice", "Slice"] or size.is_dynamic:
        return None
    straight, *halves = users
    if _numbers(heads, 1) != [0, 2, 1, 3] or not (addition := _only_reader(straight, "Add")):
        return None
    crossed, half = source(addition, 1), size.get_length() / 2
    if not (
        _is(crossed, "Multiply")
        and _is(swapped := source(crossed, 0), "Concat")
        and swapped.get_input_size() == 2
    ):
        return None
    negated, low = source(swapped, 0), source(swapped, 1)
    if not (
        _is(negated, "Multiply") and _numbers(negated, 1) == [-1] and {source(negated, 0), low} == set(halves)
    ):
        return None
    bounds = [
        [min(2 * half, *_numbers(part, at), math.inf) for at in (1, 2, 3)] + _numbers(part, 4)
        for part in (low, source(negated, 0))
    ]
    cos, sin = straight.input_value(1), crossed.input_value(1)
    fits = all(
        table.get_partial_shape().same_scheme(ov.PartialShape([-1, 1, -1, size])) for table in (cos, sin)
    )
    if (
        bounds != [[0, half, 1, 3], [half, 2 * half, 1, 3]]
        or swapped.get_attributes()["axis"] not in (-1, 3)
        or not fits
    ):
        return None
    return Rotation(heads.output(0), addition.output(0), cos, sin)


def _is(node: ov.Node, kind: str) -> bool:
    return bool(node.get_type_name() == kind)


def _only_reader(node: ov.Node, kind: str) -> ov.Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 and _is(found[0], kind) else None


def _numbers(node: ov.Node, index: int) -> list[float]:
    """Of that input, if it is a constant."""
    found = values(source(node, index)) if index < node.get_input_size() else None
    return [] if found is None else found.ravel().tolist()

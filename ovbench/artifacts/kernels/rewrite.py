"""Puts the kernel's operations in the place of a graph's layers."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov

from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.layers import Layer, Swap
from ovbench.artifacts.kernels.weights import read_decompression, readers, source, unconverted, values


def swap_in(
    model: ov.Model, swaps: Sequence[Swap], extension: Extension, packed: Callable[[Swap], ov.Node]
) -> dict[str, list[str]]:
    """Layers that read one tensor become one operation. Returns the layers of each new operation."""
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    sharing: dict[tuple[str, int], list[Swap]] = {}
    for swap in (swap for swap in swaps if not swap.expert_sizes):
        x = nodes[swap.name].input_value(0)
        sharing.setdefault((x.get_node().get_friendly_name(), x.get_index()), []).append(swap)
    operations: dict[ov.Node, list[Swap]] = {}
    for group in sharing.values():
        x = nodes[group[0].name].input_value(0)
        for _ in range(group[0].nodes_before):
            x = x.get_node().input_value(0)
        operation = extension.linear(x, [packed(swap) for swap in group], [swap.rows for swap in group])
        operation.set_friendly_name(f"{group[0].name}/sparse")
        operations[operation] = group
        for swap, output in zip(group, operation.outputs(), strict=True):
            _replace(readers(nodes[swap.name])[0] if swap.has_bias else nodes[swap.name], output)
    for down in list(operations):
        if len(operations[down]) == 1 and (found := _gate_and_up(down)) and found[0].get_node() in operations:
            first = found[0].get_node()
            before = operations.pop(first)
            group = [*(before[output.get_index()] for output in found), *operations.pop(down)]
            matrices, rows = [packed(swap) for swap in group], [swap.rows for swap in group]
            operation = extension.linear(first.input_value(0), matrices, rows, gated=True)
            operation.set_friendly_name(first.get_friendly_name())
            operations[operation] = group
            _replace(down, operation.output(0))
    for swap in (swap for swap in swaps if swap.expert_sizes):
        x, _, ends = nodes[swap.name].input_values()
        operation = extension.experts(x, packed(swap), ends, swap.rows, swap.expert_sizes)
        operation.set_friendly_name(f"{swap.name}/sparse")
        operations[operation] = [swap]
        _replace(nodes[swap.name], operation.output(0))
    model.validate_nodes_and_infer_types()
    return {node.get_friendly_name(): [swap.name for swap in group] for node, group in operations.items()}


def _gate_and_up(down: ov.Node) -> tuple[ov.Output, ov.Output] | None:
    """The two outputs of one operation, if the node's input is their SwiGLU."""
    product = source(down, 0)
    if product.get_type_name() != "Multiply" or product.get_output_element_type(0) != ov.Type.f32:
        return None
    for activated, up in itertools.permutations(product.input_values()):
        swish = activated.get_node()
        if swish.get_type_name() == "Swish" and swish.get_input_size() == 1:
            gate = swish.input_value(0)
            is_pair = gate.get_node().outputs() in ([gate, up], [up, gate])
            if is_pair and gate.get_partial_shape().same_scheme(up.get_partial_shape()):
                return gate, up
    return None


def find_tied_embedding(model: ov.Model, head: Layer, stored_at: Callable[[str], object]) -> str | None:
    """The node that gives the tokens' rows of the head's own matrix, scales and all."""
    for node in model.get_ops():
        if _is_lookup(node):
            table, last, scales = read_decompression(node.input_value(0)), node, None
        elif node.get_type_name() == "Multiply" and all(
            _is_lookup(unconverted(source(node, index))) for index in (0, 1)
        ):
            codes, factors = (unconverted(source(node, index)) for index in (0, 1))
            table, last, scales = read_decompression(codes.input_value(0)), node, values(source(factors, 0))
        else:
            continue
        of_head = head.weights
        if (
            table
            and last.get_output_element_type(0) == ov.Type.f32
            and stored_at(table.name) == stored_at(of_head.name)
            and table.constant.get_element_type().bitwidth == 8
            and of_head.scales.shape[1] == 1
            and not of_head.transposed
            and np.array_equal(table.zero_points, of_head.zero_points)
            and np.array_equal(table.scales if scales is None else table.scales * scales, of_head.scales)
        ):
            return last.get_friendly_name()
    return None


def swap_embedding(model: ov.Model, name: str, extension: Extension, packed: ov.Node) -> None:
    """So that the weights file holds a tied matrix once."""
    last = next(node for node in model.get_ops() if node.get_friendly_name() == name)
    lookup = last if _is_lookup(last) else unconverted(source(last, 0))
    width = last.get_output_partial_shape(0)[-1].get_length()
    operation = extension.rows(lookup.input_value(1), packed, width)
    operation.set_friendly_name(f"{name}/rows")
    _replace(last, operation.output(0))
    model.validate_nodes_and_infer_types()


def _is_lookup(node: ov.Node) -> bool:
    if node.get_type_name() != "Gather" or node.get_attributes().get("batch_dims"):
        return False
    axis = values(source(node, 2))
    return axis is not None and not axis.any()


def _replace(node: ov.Node, output: ov.Output) -> None:
    output.set_names(node.output(0).get_names())
    for target in node.output(0).get_target_inputs():
        target.replace_source_output(output)

"""Writes int8 linear layers as 1x1 convolutions over the tokens, with the same weights and sums.

On CPUs with AVX2 alone, OpenVINO's int8 MatMul packs its weights again on every call, and is hardly
faster than fp32. Its int8 convolution packs them once.
"""

import dataclasses

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.ir import IR
from ovbench.artifacts.ir_writer import GraphWriter

_SWAP_TOKENS_AND_CHANNELS = np.array([0, 2, 1])


def use_convolutions(writer: GraphWriter, ir: IR) -> None:
    """For graphs that ovbench assembled."""

    def reshaped(constant: ov.Node, leading: tuple[int, ...] = ()) -> ov.Node:
        """Weights and scales gain the filter's length, and a bias has its channels before the tokens."""
        stored = ir.constants[constant.get_friendly_name()]
        shape = (*leading, stored.shape[-1], 1) if leading else (*stored.shape, 1)
        return writer.refer_to(
            dataclasses.replace(stored, shape=shape), f"{constant.get_friendly_name()}/1x1"
        )

    for quantizer in writer.model.get_ordered_ops():
        if quantizer.get_type_name() != "FakeQuantize" or len(quantizer.get_output_partial_shape(0)) != 3:
            continue
        readers = [target.get_node() for target in quantizer.output(0).get_target_inputs()]
        channels_first = ops.transpose(
            quantizer, _SWAP_TOKENS_AND_CHANNELS, name=f"{quantizer.get_friendly_name()}/channels_first"
        )
        for matmul in readers:
            name = matmul.get_friendly_name()
            converted, scale = (value.get_node() for value in matmul.input_value(1).get_node().input_values())
            weights = ops.multiply(
                ops.convert(reshaped(converted.input_value(0).get_node()), np.float32), reshaped(scale)
            )
            convolution = ops.convolution(channels_first, weights, [1], [0], [0], [1], name=name)
            # Before the transpose, the addition that follows every int8 product fuses into the convolution.
            (addition,) = (target.get_node() for target in matmul.output(0).get_target_inputs())
            bias = reshaped(addition.input_value(1).get_node(), (1,))
            biased = ops.add(convolution, bias, name=addition.get_friendly_name())
            output = ops.transpose(biased, _SWAP_TOKENS_AND_CHANNELS, name=f"{name}/tokens_first")
            output.output(0).set_names(addition.output(0).get_names())
            for target in addition.output(0).get_target_inputs():
                target.replace_source_output(output.output(0))
    writer.model.validate_nodes_and_infer_types()


def convolve_over_the_first_axis(model: ov.Model) -> bool:
    """For paged attention, whose tokens lie there. As a batch, each token would read the weights again.

    Returns whether the model has any convolution of ours.
    """
    orders = {"channels_first": (1, 2, 0), "tokens_first": (2, 0, 1)}
    found = [
        (node, order)
        for node in model.get_ops()
        if node.get_type_name() == "Transpose"
        and (order := orders.get(node.get_friendly_name().rpartition("/")[2]))
    ]
    for node, order in found:  # The weights file cannot take new constants, but it has each of these.
        axes = ops.concat([ops.constant(np.array([axis], np.int64)) for axis in order], 0)
        node.input(1).replace_source_output(axes.output(0))
    if found:
        model.validate_nodes_and_infer_types()
    return bool(found)

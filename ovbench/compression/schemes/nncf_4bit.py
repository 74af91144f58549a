"""Has NNCF compress linear layers to 4 bits, given as a small model with samples of their input."""

import logging

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nncf.quantization import advanced_parameters as advanced

from ovbench.artifacts.ir_writer import unpack_codes
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.slots import Group, Slot

nncf.set_log_level(logging.ERROR)


def compress_group(
    group: Group, tokens: np.ndarray | None, samples: int, block_type: str, group_size: int, **methods: bool
) -> dict[Slot, Encoded]:
    """The layers go in as one matrix, so that they share AWQ's factors for their input.

    `methods` are NNCF's switches for what it learns from the tokens.
    """
    x = ops.parameter([1, -1, group[0].inputs], np.float32)
    # AWQ takes only layers that follow an activation function. This one changes nothing.
    activated = ops.prelu(x, np.ones(1, np.float32))
    stacked = np.concatenate([slot.matrix.cpu().numpy() for slot in group])
    model = ov.Model(
        [ops.matmul(activated, ops.constant(stacked, shared_memory=True), False, True, name="layer")], [x]
    )
    options = {}
    if tokens is not None:
        count = min(samples, len(tokens))
        used = tokens[: len(tokens) // count * count] if methods["gptq"] else tokens[:count]
        options = {
            "dataset": nncf.Dataset(list(used.reshape(count, 1, -1, used.shape[1]))),
            "subset_size": count,
            **methods,
            "advanced_parameters": advanced.AdvancedCompressionParameters(
                awq_params=advanced.AdvancedAWQParameters(subset_size=count),
                scale_estimation_params=advanced.AdvancedScaleEstimationParameters(subset_size=count),
                gptq_params=advanced.AdvancedGPTQParameters(subset_size=count),
            ),
        }
    mode = {"nf4": "NF4", "i4": "INT4_SYM", "u4": "INT4_ASYM"}[block_type]
    compressed = nncf.compress_weights(
        model, mode=nncf.CompressWeightsMode[mode], group_size=group_size, all_layers=True, **options
    )
    whole = _read_layer(next(node for node in compressed.get_ops() if node.get_type_name() == "MatMul"))
    ends = np.cumsum([slot.outputs for slot in group])
    return {slot: whole.rows(slice(end - slot.outputs, end)) for slot, end in zip(group, ends, strict=True)}


def _read_layer(matmul: ov.Node) -> Encoded:
    before = matmul.input_value(0).get_node()
    smooth = _constant(before, 1).data.ravel().copy() if before.get_type_name() == "Multiply" else None
    operands, node = {}, matmul.input_value(1).get_node()
    while node.get_type_name() != "Constant":
        if node.get_type_name() in ("Multiply", "Subtract"):
            operands[node.get_type_name()] = _constant(node, 1)
        node = node.input_value(0).get_node()
    return Encoded(
        _codes(node),
        operands["Multiply"].data.copy(),
        element_type=node.get_element_type().get_type_name(),
        zero_point=_codes(operands["Subtract"]) if "Subtract" in operands else None,
        smooth=smooth,
    )


def _constant(node: ov.Node, index: int) -> ov.Node:
    operand = node.input_value(index).get_node()
    return _constant(operand, 0) if operand.get_type_name() == "Convert" else operand


def _codes(constant: ov.Node) -> np.ndarray:
    return unpack_codes(constant.data.view(np.uint8).ravel(), 4, tuple(constant.shape))

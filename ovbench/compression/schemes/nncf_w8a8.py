"""Has NNCF smooth and quantize a few linear layers, given as a small model of their own.

Only linear layers are ever shown to NNCF, so attention stays as OpenVINO fuses it. SmoothQuant and
the range estimator read nothing but each channel's extremes in each window, so these two rows stand
for the window exactly.
"""

import logging
from collections.abc import Mapping

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nncf.quantization.advanced_parameters import AdvancedSmoothQuantParameters, OverflowFix

from ovbench.compression.schemes.encoded import Encoded, InputQuantizer
from ovbench.models.slots import Group, Slot

nncf.set_log_level(logging.ERROR)


def quantize_groups(
    extremes: Mapping[Group, list[np.ndarray]], smooth_alpha: float, overflow_fix: bool
) -> dict[Slot, Encoded]:
    """`extremes` holds, for each window, the lowest and highest value of each input channel."""
    windows = [
        {_input_name(group): rows[None] for group, rows in zip(extremes, window, strict=True)}
        for window in zip(*extremes.values(), strict=True)
    ]
    quantized = nncf.quantize(
        _small_model(list(extremes)),
        nncf.Dataset(windows),
        subset_size=len(windows),
        model_type=nncf.ModelType.TRANSFORMER,
        preset=nncf.QuantizationPreset.MIXED,  # Symmetric weights, unsigned activations.
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=OverflowFix.ENABLE if overflow_fix else OverflowFix.DISABLE,
            disable_bias_correction=True,
            smooth_quant_alphas=AdvancedSmoothQuantParameters(matmul=smooth_alpha),
        ),
    )
    nodes = {node.get_friendly_name(): node for node in quantized.get_ops()}
    encoded = {}
    for group in extremes:
        smooth, quantizer = _read_quantizer(nodes[group[0].name].input_value(0).get_node(), group[0].inputs)
        for slot in group:
            values, scale = _read_weights(nodes[slot.name].input_value(1).get_node())
            encoded[slot] = Encoded(values, scale, smooth=smooth, quantizer=quantizer)
    return encoded


def _input_name(group: Group) -> str:
    return f"{group[0].name}.input"


def _small_model(groups: list[Group]) -> ov.Model:
    inputs, outputs = [], []
    for group in groups:
        shared = ops.parameter([1, 2, group[0].inputs], np.float32, name=_input_name(group))
        shared.output(0).set_names({_input_name(group)})
        inputs.append(shared)
        for slot in group:
            weights = ops.constant(slot.matrix.cpu().numpy(), shared_memory=True)
            outputs.append(ops.matmul(shared, weights, False, True, name=slot.name))
    return ov.Model(outputs, inputs)


def _read_quantizer(fake_quantize: ov.Node, inputs: int) -> tuple[np.ndarray, InputQuantizer]:
    before = fake_quantize.input_value(0).get_node()
    smooth = (
        _operand(before, 1).ravel() if before.get_type_name() == "Multiply" else np.ones(inputs, np.float32)
    )
    return smooth, InputQuantizer.covering(
        _operand(fake_quantize, 1).item(), _operand(fake_quantize, 2).item()
    )


def _read_weights(multiply: ov.Node) -> tuple[np.ndarray, np.ndarray]:
    values = _operand(multiply.input_value(0).get_node(), 0)
    return values, np.broadcast_to(_operand(multiply, 1), (len(values), 1)).copy()


def _operand(node: ov.Node, index: int) -> np.ndarray:
    return node.input_value(index).get_node().data.copy()

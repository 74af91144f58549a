"""A layer whose arrays are in the weights file, and the graph operations that compute it.

A quantizer also shifts its input up to start at zero, and a constant after the product takes that back.
OpenVINO does the same with a zero point, but needs minutes for it each time that it compiles a 7B model.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.ir import Stored
from ovbench.artifacts.ir_writer import DECOMPRESSION_SUFFIX, ELEMENT_TYPES, GraphWriter, WeightsFile
from ovbench.compression.schemes.encoded import ACTIVATION_LEVELS, SMALLEST_EXTENT, Encoded, InputQuantizer


@dataclass(frozen=True)
class WrittenLayer:
    values: Stored
    scale: Stored | None = None
    zero_point: Stored | None = None
    bias: Stored | None = None
    unshift: Stored | None = None  # Part of the bias, unless a scale for each token comes between.
    order: Stored | None = None
    smooth: Stored | None = None
    quantizer: InputQuantizer | None = None


def write_layer(encoded: Encoded, bias: np.ndarray | None, weights: WeightsFile) -> WrittenLayer:
    unshift = None
    if encoded.quantizer and encoded.scale is not None:
        sums = encoded.values.sum(axis=1, dtype=np.int32)
        unshift = (encoded.quantizer.low * sums * encoded.scale.ravel()).astype(np.float32)
        if not encoded.quantizer.per_token:
            bias, unshift = unshift if bias is None else bias + unshift, None
    return WrittenLayer(
        weights.append(encoded.values, encoded.element_type),
        None if encoded.scale is None else weights.append(encoded.scale),
        None if encoded.zero_point is None else weights.append(encoded.zero_point, encoded.element_type),
        None if bias is None else weights.append(bias),
        None if unshift is None else weights.append(unshift),
        None if encoded.order is None else weights.append_once(encoded.order),
        None if encoded.smooth is None else weights.append_once(encoded.smooth),
        encoded.quantizer,
    )


class LayerBuilder:
    def __init__(self, writer: GraphWriter) -> None:
        self._writer, self.refer_to = writer, writer.refer_to
        self._inputs: dict[object, tuple[ov.Output, ov.Node | None]] = {}

    def embedding(self, name: str, layer: WrittenLayer, tokens: ov.Output) -> ov.Node:
        if layer.smooth:  # It shares the matrix of a head whose inputs are scaled.
            rows = self.embedding(name, dataclasses.replace(layer, smooth=None), tokens)
            return ops.multiply(rows, self._along_channels(layer.smooth, rows.output(0), f"{name}.factors"))
        if (
            layer.values.element_type != "i8"
            or not layer.scale
            or layer.scale.element_type != "f32"
            or layer.zero_point
            or len(layer.values.shape) != 2
        ):
            return ops.gather(self.weights(name, layer), tokens, np.int32(0), name=name)
        # The rows are picked first. Beside int8 activations, OpenVINO would expand the whole table to floats.
        values, scales = (
            ops.gather(self._writer.refer_to(stored, f"{name}.{part}"), tokens, np.int32(0))
            for part, stored in (("weight", layer.values), ("scale", layer.scale))
        )
        return ops.multiply(ops.convert(values, np.float32), scales, name=name)

    def linear(self, name: str, layer: WrittenLayer, x: ov.Output) -> ov.Node:
        # Layers that treat one tensor alike share the result.
        treatment = (x.get_node().get_name(), x.get_index(), layer.order, layer.smooth, layer.quantizer)
        if treatment not in self._inputs:
            self._inputs[treatment] = self._treat_input(name, layer, x)
        treated, extents = self._inputs[treatment]
        output = ops.matmul(treated, self.weights(name, layer), False, True, name=name)
        if layer.unshift:
            output = ops.add(
                output, self._along_channels(layer.unshift, x, f"{name}.unshift"), name=f"{name}/unshift"
            )
        if extents is not None:
            output = ops.multiply(output, extents, name=f"{name}/restore")
        if layer.bias:
            output = ops.add(output, self._along_channels(layer.bias, x, f"{name}.bias"), name=f"{name}/bias")
        return output

    def weights(self, name: str, layer: WrittenLayer, leading: int = 1) -> ov.Node:
        """In the patterns that OpenVINO runs without expanding them. Experts have two `leading` axes."""
        weights = self._writer.refer_to(layer.values, f"{name}.weight")
        if layer.scale is None:
            is_f32 = layer.values.element_type == "f32"
            return (
                weights if is_f32 else ops.convert(weights, np.float32, name=f"{name}{DECOMPRESSION_SUFFIX}")
            )
        scale_type = ELEMENT_TYPES[layer.scale.element_type]
        weights = ops.convert(weights, scale_type)
        if layer.zero_point:
            zero_point = self._writer.refer_to(layer.zero_point, f"{name}.zero_point")
            weights = ops.subtract(weights, ops.convert(zero_point, scale_type))
        weights = ops.multiply(weights, self._writer.refer_to(layer.scale, f"{name}.scale"))
        rows, groups = layer.values.shape[:leading], layer.values.shape[leading:]
        if len(groups) > 1:
            weights = ops.reshape(weights, np.array([*rows, math.prod(groups)]), False)
        return weights if scale_type == ov.Type.f32 else ops.convert(weights, np.float32)

    def _treat_input(self, name: str, layer: WrittenLayer, x: ov.Output) -> tuple[ov.Output, ov.Node | None]:
        """The input of the product, and what each token was divided by."""
        extents, channels = None, np.int32(len(x.get_partial_shape()) - 1)
        if layer.order:
            order = self._writer.refer_to(layer.order, f"{name}.order")
            x = ops.gather(x, order, channels, name=f"{name}/reorder").output(0)
        if layer.smooth:
            factors = self._along_channels(layer.smooth, x, f"{name}.factors")
            x = ops.multiply(x, factors, name=f"{name}/smooth").output(0)
        if layer.quantizer:
            if layer.quantizer.per_token:
                extents = ops.maximum(ops.reduce_max(ops.abs(x), channels, True), np.float32(SMALLEST_EXTENT))
                x = ops.divide(x, extents, name=f"{name}/normalize").output(0)
            low, high = layer.quantizer.low, layer.quantizer.high
            bounds = [ops.constant(np.float32(bound)) for bound in (low, high, 0, high - low)]
            x = ops.fake_quantize(x, *bounds, ACTIVATION_LEVELS, name=f"{name}/quantize").output(0)
        return x, extents

    def _along_channels(self, vector: Stored, x: ov.Output, name: str) -> ov.Node:
        shape = (1,) * (len(x.get_partial_shape()) - 1) + vector.shape
        return self._writer.refer_to(dataclasses.replace(vector, shape=shape), name)

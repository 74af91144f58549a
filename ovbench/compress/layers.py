"""A layer whose arrays are in the weights file, and the graph operations that compute it."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.compress.encoded import ACTIVATION_LEVELS, Encoded
from ovbench.runtime.ir import Stored
from ovbench.runtime.ir_writer import GraphWriter, WeightsFile


@dataclass(frozen=True)
class WrittenLayer:
    values: Stored
    scale: Stored | None = None
    bias: Stored | None = None
    smooth: Stored | None = None
    input_range: tuple[float, float] | None = None


def write_layer(encoded: Encoded, bias: np.ndarray | None, weights: WeightsFile) -> WrittenLayer:
    quantizer = encoded.quantizer
    return WrittenLayer(
        weights.append(encoded.values),
        None if encoded.scale is None else weights.append(encoded.scale),
        None if bias is None else weights.append(bias),
        weights.append_once(quantizer.smooth) if quantizer else None,
        (quantizer.low, quantizer.high) if quantizer else None,
    )


class LayerBuilder:
    def __init__(self, writer: GraphWriter) -> None:
        self._writer = writer
        self._inputs: dict[object, ov.Output] = {}

    def embedding(self, name: str, layer: WrittenLayer, tokens: ov.Output) -> ov.Node:
        return ops.gather(self._weights(name, layer), tokens, np.int32(0), name=name)

    def linear(self, name: str, layer: WrittenLayer, x: ov.Output) -> ov.Node:
        # Layers that treat one tensor alike share the result.
        treatment = (x.get_node().get_name(), x.get_index(), layer.smooth, layer.input_range)
        if treatment not in self._inputs:
            self._inputs[treatment] = self._treat_input(name, layer, x)
        output = ops.matmul(self._inputs[treatment], self._weights(name, layer), False, True, name=name)
        if layer.bias:
            output = ops.add(output, self._along_channels(layer.bias, x, f"{name}.bias"), name=f"{name}/bias")
        return output

    def _weights(self, name: str, layer: WrittenLayer) -> ov.Node:
        weights = self._writer.refer_to(layer.values, f"{name}.weight")
        if layer.scale is None:
            return weights
        return ops.multiply(
            ops.convert(weights, np.float32), self._writer.refer_to(layer.scale, f"{name}.scale")
        )

    def _treat_input(self, name: str, layer: WrittenLayer, x: ov.Output) -> ov.Output:
        if layer.smooth:
            factors = self._along_channels(layer.smooth, x, f"{name}.factors")
            x = ops.multiply(x, factors, name=f"{name}/smooth").output(0)
        if layer.input_range:
            bounds = [ops.constant(np.float32(bound)) for bound in layer.input_range * 2]
            x = ops.fake_quantize(x, *bounds, ACTIVATION_LEVELS, name=f"{name}/quantize").output(0)
        return x

    def _along_channels(self, vector: Stored, x: ov.Output, name: str) -> ov.Node:
        shape = (1,) * (len(x.get_partial_shape()) - 1) + vector.shape
        return self._writer.refer_to(dataclasses.replace(vector, shape=shape), name)

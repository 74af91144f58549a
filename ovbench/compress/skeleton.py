"""Exports the graph once, with stand-ins for its matrices, and later puts the real layers in."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.compress.encoded import ACTIVATION_LEVELS, InputQuantizer
from ovbench.compress.hollow import FIRST_MARKER, EmbeddingSlot, HollowModel, Slot
from ovbench.errors import InputError, OvbenchError, summarize
from ovbench.runtime.ir import Stored
from ovbench.runtime.ir_writer import GraphWriter
from ovbench.runtime.variant import MODEL_XML


@dataclass(frozen=True)
class WrittenLayer:
    """A layer whose matrix is already in the weights file."""

    stored: Stored
    scale: np.ndarray | None
    quantizer: InputQuantizer | None
    bias: np.ndarray | None


def export_skeleton(model: HollowModel, folder: Path) -> Path:
    """The exporter patches the model and its config, so `model` is of no use afterwards."""
    from optimum.exporters.openvino import export_from_model
    from optimum.intel import OVConfig

    try:
        export_from_model(
            model.module,
            folder,
            task="text-generation-with-past",
            stateful=False,
            ov_config=OVConfig(dtype="fp32"),
        )
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"optimum-intel cannot export {model.source.reference} ({summarize(error)[:200]}). "
            "Choose an architecture that it supports, such as Llama, Qwen2, Mistral, GPT-2, GPT-NeoX or MPT."
        ) from None
    return folder / MODEL_XML


def assemble(skeleton: Path, layers: Mapping[Slot, WrittenLayer]) -> GraphWriter:
    writer = GraphWriter(ov.Core().read_model(skeleton))
    stand_ins = _find_stand_ins(writer.model)
    quantized_inputs: dict[int, ov.Node] = {}
    for slot, layer in layers.items():
        if slot.marker not in stand_ins:
            raise OvbenchError(
                f"The export lost the layer {slot.name}, so ovbench cannot compress this architecture."
            )
        entry, exit_ = stand_ins[slot.marker]
        weights = writer.refer_to(layer.stored, f"{slot.name}.weight")
        if layer.scale is not None:
            weights = ops.multiply(ops.convert(weights, np.float32), ops.constant(layer.scale))
        if isinstance(slot, EmbeddingSlot):
            output = ops.gather(weights, entry.input_value(1), np.int32(0), name=slot.name)
        else:
            x = entry.input_value(0)
            if layer.quantizer:
                if id(layer.quantizer) not in quantized_inputs:
                    quantized_inputs[id(layer.quantizer)] = _quantize_input(x, layer.quantizer, slot.name)
                x = quantized_inputs[id(layer.quantizer)]
            output = ops.matmul(x, weights, False, True, name=slot.name)
        if layer.bias is not None:
            rank = len(output.get_output_partial_shape(0))
            output = ops.add(output, layer.bias.reshape([1] * (rank - 1) + [-1]), name=f"{slot.name}/bias")
        names = exit_.output(0).get_names()
        exit_.output(0).replace(output.output(0))
        output.output(0).set_names(names)
    writer.model.validate_nodes_and_infer_types()
    return writer


def _quantize_input(x: ov.Output, quantizer: InputQuantizer, name: str) -> ov.Node:
    smooth = quantizer.smooth.reshape([1] * (len(x.get_partial_shape()) - 1) + [-1])
    bounds = [ops.constant(np.float32(bound)) for bound in (quantizer.low, quantizer.high) * 2]
    smoothed = ops.multiply(x, smooth, name=f"{name}/smooth")
    return ops.fake_quantize(smoothed, *bounds, ACTIVATION_LEVELS, name=f"{name}/quantize")


def _find_stand_ins(model: ov.Model) -> dict[int, tuple[ov.Node, ov.Node]]:
    """The first and last node of each stand-in, by its marker."""
    found = {}
    for node in model.get_ops():
        if (
            node.get_type_name() != "Sin"
            or (spread := node.input_value(0).get_node()).get_type_name() != "MatMul"
        ):
            continue
        markers = spread.input_value(1).get_node()
        if markers.get_type_name() == "Constant" and markers.data.min() == markers.data.max() >= FIRST_MARKER:
            found[int(markers.data.max())] = (spread.input_value(0).get_node(), node)
    return found

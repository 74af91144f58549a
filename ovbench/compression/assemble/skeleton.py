"""Exports the graph once, with stand-ins for its matrices, and later puts the real layers in."""

from collections.abc import Mapping
from pathlib import Path

import openvino as ov

from ovbench.compression.assemble.layers import LayerBuilder, WrittenLayer
from ovbench.errors import InputError, OvbenchError, summarize
from ovbench.models.hollow import FIRST_MARKER, EmbeddingSlot, HollowModel, Slot
from ovbench.runtime.ir_writer import GraphWriter
from ovbench.runtime.variant import MODEL_XML
from ovbench.system.child import importing


def export_skeleton(model: HollowModel, folder: Path) -> Path:
    """The exporter patches the model and its config, so `model` is of no use afterwards."""
    with importing():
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
    builder = LayerBuilder(writer)
    for slot, layer in layers.items():
        if slot.marker not in stand_ins:
            raise OvbenchError(
                f"The export lost the layer {slot.name}, so ovbench cannot compress this architecture."
            )
        entry, exit_ = stand_ins[slot.marker]
        if isinstance(slot, EmbeddingSlot):
            output = builder.embedding(slot.name, layer, entry.input_value(1))
        else:
            output = builder.linear(slot.name, layer, entry.input_value(0))
        names = exit_.output(0).get_names()
        exit_.output(0).replace(output.output(0))
        output.output(0).set_names(names)
    writer.model.validate_nodes_and_infer_types()
    return writer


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

"""Puts the real layers into a graph that was exported with stand-ins."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import openvino as ov

from ovbench.artifacts.ir_writer import GraphWriter
from ovbench.artifacts.linears import UNCOMPRESSED_SUFFIX, find_linears
from ovbench.compression.assemble.experts import build_mixture
from ovbench.compression.assemble.layers import LayerBuilder, WrittenLayer
from ovbench.models.mixtures import Mixture
from ovbench.models.slots import FIRST_MARKER, EmbeddingSlot, Slot
from ovbench.system.errors import Cause, OvbenchError


def assemble(skeleton: Path, slots: Sequence[Slot], layers: Mapping[str, WrittenLayer]) -> GraphWriter:
    """`slots` are those that have a stand-in."""
    writer = GraphWriter(ov.Core().read_model(skeleton))
    stand_ins = _find_stand_ins(writer.model)
    builder = LayerBuilder(writer)
    for slot in slots:
        if slot.marker not in stand_ins:
            raise OvbenchError(
                f"The export lost the layer {slot.name}, so ovbench cannot compress this architecture.",
                Cause.UNSUPPORTED,
            )
        entry, exit_ = stand_ins[slot.marker]
        if isinstance(slot, EmbeddingSlot):
            output = builder.embedding(slot.name, layers[slot.name], entry.input_value(1))
        elif isinstance(slot, Mixture):
            output = build_mixture(builder, slot, layers.__getitem__, entry.input_value(0).get_node())
        else:
            output = builder.linear(slot.name, layers[slot.name], entry.input_value(0))
        names = exit_.output(0).get_names()
        exit_.output(0).replace(output.output(0))
        output.output(0).set_names(names)
    writer.model.validate_nodes_and_infer_types()
    for linear in find_linears(
        writer.model
    ):  # The stored weights are no constants yet, so these are the rest.
        linear.matmul.set_friendly_name(linear.name + UNCOMPRESSED_SUFFIX)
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

"""Writes a variant's graphs again for the sparse kernel, over one new weights file, a layer at a time."""

import functools
from collections.abc import Mapping
from pathlib import Path

import openvino as ov

from ovbench.kernels.extension import Extension
from ovbench.kernels.rewrite import Swap, read_int8_layer, swap_in
from ovbench.runtime.audit import read_codes
from ovbench.runtime.convolutions import use_convolutions
from ovbench.runtime.graphs import write_linked
from ovbench.runtime.ir import IR, Stored
from ovbench.runtime.ir_writer import GraphWriter, WeightsFile
from ovbench.runtime.linears import find_head, find_linears
from ovbench.system.console import Progress


def pack_graphs(
    graphs: Mapping[str, IR], folder: Path, library: Path, *, convolutions: bool
) -> dict[str, list[str]]:
    """Returns the layers of each sparse operation. When no layer would gain, it writes no graph."""
    extension = Extension(library)
    weights = WeightsFile(folder / "weights.bin", writable=True)
    packed = _pack_layers(graphs["stored"], extension, weights)
    if not packed:
        return {}
    copied: dict[tuple[int, int], Stored] = {}

    def copy_from(source: Path, stored: Stored) -> Stored:
        span = (stored.offset, stored.size)  # The convolution form gives the same bytes another shape.
        if span not in copied:
            copied[span] = weights.append_from(source, stored)
        return copied[span]

    for name, ir in graphs.items():
        writer = GraphWriter.open(ir, move=functools.partial(copy_from, ir.bin))
        refer = functools.partial(_refer, writer, packed)
        operations = swap_in(writer.model, list(packed), extension, refer)
        write_linked(writer, folder / f"{name}.xml", weights)
        if convolutions and name != "stored":
            use_convolutions(writer, ir)
            write_linked(writer, folder / f"{name}-convolution.xml", weights)
    return operations


def _refer(writer: GraphWriter, packed: Mapping[Swap, Stored], swap: Swap) -> ov.Node:
    return writer.refer_to(packed[swap], f"{swap.name}/packed", moves=False)


def _pack_layers(ir: IR, extension: Extension, weights: WeightsFile) -> dict[Swap, Stored]:
    model = ov.Core().read_model(ir.xml)
    head = find_head(model)
    # The head stays with OpenVINO: the last token is picked before it.
    linears = [
        linear for linear in find_linears(model) if not head or linear.name != head.get_friendly_name()
    ]
    progress = Progress(f"Packing {ir.xml.parent} for the sparse kernel", len(linears))
    packed = {}
    for linear in linears:
        if layer := read_int8_layer(linear.matmul):
            content = layer.pack_if_faster(extension, read_codes(ir, linear.weight.get_friendly_name()))
            if content is not None:
                packed[layer.swap] = weights.append(content)
        progress.advance()
    return packed

"""Writes a variant's graphs again for ovbench's kernel, over one new weights file, a layer at a time."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import openvino as ov

from ovbench.artifacts.audit import read_codes
from ovbench.artifacts.convolutions import use_convolutions
from ovbench.artifacts.graphs import write_linked
from ovbench.artifacts.ir import IR, Stored
from ovbench.artifacts.ir_writer import GraphWriter, WeightsFile
from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.layers import Swap, read_layer
from ovbench.artifacts.kernels.rewrite import find_tied_embedding, swap_embedding, swap_in
from ovbench.artifacts.linears import find_head, find_linears
from ovbench.artifacts.manifest import Packing
from ovbench.system.console import Progress


@dataclass
class _PackedLayers:
    stored: dict[Swap, Stored] = field(default_factory=dict)
    formats: Counter[str] = field(default_factory=Counter)
    embedding: tuple[str, Swap] | None = None  # Its node, and the head whose matrix it shares.


def pack_graphs(
    graphs: Mapping[str, IR], folder: Path, library: Path, *, skips_zeros: bool, convolutions: bool
) -> Packing:
    """When the kernel has nothing to do, it writes no graph."""
    extension = Extension(library)
    weights = WeightsFile(folder / "weights.bin", writable=True)
    packed = _pack_layers(graphs["stored"], extension, weights, skips_zeros)
    packing = Packing(formats=packed.formats)
    if not packed.stored or (skips_zeros and not packing.skips_zeros):
        weights.path.unlink(missing_ok=True)
        return Packing()
    copied: dict[tuple[int, int], Stored] = {}

    def copy_from(source: Path, stored: Stored) -> Stored:
        span = (stored.offset, stored.size)  # The convolution form gives the same bytes another shape.
        if span not in copied:
            copied[span] = weights.append_from(source, stored)
        return copied[span]

    for name, ir in graphs.items():
        writer = GraphWriter.open(ir, move=functools.partial(copy_from, ir.bin))
        refer = functools.cache(functools.partial(_refer, writer, packed.stored))
        packing.operations = swap_in(writer.model, list(packed.stored), extension, refer)
        if packed.embedding:
            swap_embedding(writer.model, packed.embedding[0], extension, refer(packed.embedding[1]))
        write_linked(writer, folder / f"{name}.xml", weights)
        if convolutions and name != "stored":
            use_convolutions(writer, ir)
            write_linked(writer, folder / f"{name}-convolution.xml", weights)
    return packing


def _refer(writer: GraphWriter, packed: Mapping[Swap, Stored], swap: Swap) -> ov.Node:
    return writer.refer_to(packed[swap], f"{swap.name}/packed", moves=False)


def _pack_layers(ir: IR, extension: Extension, weights: WeightsFile, skips_zeros: bool) -> _PackedLayers:
    model, packed = ov.Core().read_model(ir.xml), _PackedLayers()
    linears, head = find_linears(model), find_head(model)
    progress = Progress(f"Packing {ir.xml.parent} for ovbench's kernel", len(linears))
    for linear in linears:
        if layer := read_layer(linear.matmul):
            is_head = head is not None and linear.name == head.get_friendly_name()
            if is_head and (embedding := find_tied_embedding(model, layer, ir.constants.get)):
                packed.embedding = (embedding, layer.swap)
            codes, is_tied = read_codes(ir, layer.weights.name), is_head and packed.embedding is not None
            content, form, sizes = layer.pack(extension, codes, skips_zeros=skips_zeros and not is_tied)
            packed.stored[replace(layer.swap, expert_sizes=sizes)] = weights.append(content)
            packed.formats[form] += linear.parameters
        progress.advance()
    return packed

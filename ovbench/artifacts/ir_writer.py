"""Writes IR whose weights are already on disk, so that they never pass through memory again.

A stored weight stands in the graph as a parameter. After OpenVINO has serialized the graph, those
parameters become constants that point into the weights file.
"""

import dataclasses
import functools
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.ir import IR, Stored, stored_at
from ovbench.system.files import write_atomically
from ovbench.system.scratch import scratch_folder

DECOMPRESSION_SUFFIX = "/decompression"  # Of a Convert that OpenVINO must not fold into its constant.
_ALIGNMENT = 64
_LARGEST_INLINE_CONSTANT = 4096  # Shape inference reads small constants, so they stay in the graph.
ELEMENT_TYPES = {
    kind.get_type_name(): kind for kind in vars(ov.Type).values() if isinstance(kind, ov.Type)
} | {"boolean": ov.Type.boolean}


Move = Callable[[Stored], Stored]


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Lowest bits first, as OpenVINO stores types narrower than a byte."""
    if bits >= 8:
        return np.ascontiguousarray(codes)
    fields = np.pad(codes.ravel().view(np.uint8), (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    return functools.reduce(np.bitwise_or, (fields[:, index] << (index * bits) for index in range(8 // bits)))


def unpack_codes(content: np.ndarray, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    fields = [(content >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=1).ravel()[: math.prod(shape)].reshape(shape)


class NotInWeightsFile(Exception):
    """A graph needs a constant that a read-only weights file lacks."""


class WeightsFile:
    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        self._writable = writable
        self._offsets: dict[bytes, int] = {}

    def append(self, array: np.ndarray, element_type: str | None = None) -> Stored:
        """With `element_type`, the array holds its codes, one to an element."""
        element_type = element_type or ov.Type(array.dtype).get_type_name()
        content = pack_codes(array, ELEMENT_TYPES[element_type].bitwidth)
        return Stored(element_type, array.shape, self._write(content.data), content.nbytes)

    def append_once(self, array: np.ndarray) -> Stored:
        """For a small array that several layers share."""
        return Stored(
            ov.Type(array.dtype).get_type_name(), array.shape, self.offset_of(array.tobytes()), array.nbytes
        )

    def append_from(self, source: Path, stored: Stored) -> Stored:
        content = np.fromfile(source, np.uint8, stored.size, offset=stored.offset)
        return dataclasses.replace(stored, offset=self._write(content.data))

    def learn(self, ir: IR) -> None:
        """Note the small constants that `ir` already keeps in this file."""
        with self.path.open("rb") as stream:
            for stored in ir.constants.values():
                if stored.size <= _LARGEST_INLINE_CONSTANT:
                    stream.seek(stored.offset)
                    self._offsets[stream.read(stored.size)] = stored.offset

    def offset_of(self, content: bytes) -> int:
        if content not in self._offsets:
            self._offsets[content] = (
                self._write(memoryview(content)) if self._writable else self._find(content)
            )
        return self._offsets[content]

    def _write(self, content: memoryview) -> int:
        with self.path.open("ab") as stream:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            offset = stream.tell()
            stream.write(content)
        return offset

    def _find(self, content: bytes) -> int:
        alignment = min(len(content) & -len(content), 8) or 1
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            offset = mapped.find(content)
            while offset > 0 and offset % alignment:
                offset = mapped.find(content, offset + 1)
        if offset < 0:
            raise NotInWeightsFile
        return offset


class GraphWriter:
    """Holds a model while it is edited, with the stored weights that it refers to.

    For a graph that goes to another weights file, `move` brings each weight that is still in use there.
    """

    def __init__(self, model: ov.Model, move: Move | None = None) -> None:
        self.model = model
        self._move = move
        self._references: dict[str, tuple[Stored, Move | None]] = {}

    @classmethod
    def open(cls, ir: IR, core: ov.Core | None = None, move: Move | None = None) -> "GraphWriter":
        writer = cls((core or ov.Core()).read_model(ir.xml), move)
        for node in writer.model.get_ops():
            stored = ir.constants.get(node.get_friendly_name())
            if node.get_type_name() == "Constant" and stored and stored.size > _LARGEST_INLINE_CONSTANT:
                node.output(0).replace(writer.refer_to(stored, node.get_friendly_name()).output(0))
        return writer

    def refer_to(self, stored: Stored, name: str, *, moves: bool = True) -> ov.Node:
        parameter = ops.parameter(list(stored.shape), ELEMENT_TYPES[stored.element_type], name=name)
        self.model.add_parameters([parameter])
        self._references[name] = (stored, self._move if moves else None)
        return parameter

    def write(self, xml: Path, weights: WeightsFile) -> None:
        in_use = {
            value.get_node().get_friendly_name()
            for node in self.model.get_ops()
            for value in node.input_values()
        }
        unused = self._references.keys() - in_use
        for parameter in self.model.get_parameters():
            if parameter.get_friendly_name() in unused:
                self.model.remove_parameter(parameter)
        with scratch_folder() as scratch:
            draft = scratch / "graph.xml"
            ov.save_model(self.model, draft, compress_to_fp16=False)
            root = ElementTree.parse(draft).getroot()
            inline = draft.with_suffix(".bin").read_bytes()
        for layer in root.iter("layer"):
            if layer.attrib["type"] == "Const":
                data = layer.findall("data")[0]
                stored = stored_at(data.attrib)
                data.set(
                    "offset", str(weights.offset_of(inline[stored.offset : stored.offset + stored.size]))
                )
            elif layer.attrib["type"] == "Parameter" and layer.attrib["name"] in self._references:
                stored, move = self._references[layer.attrib["name"]]
                stored = move(stored) if move else stored
                layer.set("type", "Const")
                layer.findall("data")[0].attrib.update(offset=str(stored.offset), size=str(stored.size))
            elif layer.attrib["name"].endswith(DECOMPRESSION_SUFFIX) and layer.find("rt_info") is None:
                # The Python API cannot set this attribute.
                ElementTree.SubElement(
                    ElementTree.SubElement(layer, "rt_info"), "attribute", name="decompression", version="0"
                )
        write_atomically(xml, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))

"""The compiled extension, from Python: packing a matrix, and making the operations that read it."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from openvino.utils.node_factory import NodeFactory

from ovbench.artifacts.kernels.build import KernelUnavailable
from ovbench.artifacts.kernels.weights import Integers

_Receiver = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint8), ctypes.c_size_t)

Vector = np.ndarray | float


class Extension:
    """A packed matrix stands for `(x * multipliers) @ weights.T + biases`."""

    def __init__(self, library: Path) -> None:
        self._functions = ctypes.CDLL(str(library.absolute()))
        self._functions.ovbench_sparse_path.restype = ctypes.c_char_p
        self._functions.ovbench_format_of.restype = ctypes.c_char_p
        self._factory = NodeFactory()
        self._factory.add_extension(str(library.absolute()))

    @property
    def path(self) -> str:
        """The instruction set that runs on this CPU."""
        name: str = self._functions.ovbench_sparse_path().decode()
        if name.startswith("!"):
            raise KernelUnavailable(name[1:])
        return name

    def pack_windowed(
        self, weights: np.ndarray, scales: Vector, biases: Vector = 0.0, multipliers: Vector = 1.0
    ) -> np.ndarray:
        rows, inputs = weights.shape
        signed = weights.astype(np.int8, casting="safe", copy=False)
        vectors = (_floats(scales, rows), _floats(biases, rows), _floats(multipliers, inputs))
        return _packed_by(self._functions.ovbench_pack_windowed, signed, rows, inputs, *vectors)

    def pack_grouped(
        self,
        integers: Integers,
        biases: Vector = 0.0,
        multipliers: Vector = 1.0,
        *,
        skips_zeros: bool = False,
    ) -> np.ndarray:
        (rows, inputs), groups = integers.codes.shape, integers.scales.shape[1]
        return _packed_by(
            self._functions.ovbench_pack_grouped,
            *(integers.codes, rows, inputs, groups, integers.bits, skips_zeros, integers.zero_points),
            *(_floats(integers.scales, rows * groups), _floats(biases, rows), _floats(multipliers, inputs)),
        )

    def format_of(self, packed: np.ndarray) -> str:
        return self._functions.ovbench_format_of(packed.ctypes).decode()

    def linear(
        self, x: ov.Output, packed: Sequence[ov.Node], rows: Sequence[int], *, gated: bool = False
    ) -> ov.Node:
        """One operation for matrices that share their input and multipliers, with an output for each.

        When `gated`, they are the gate, up and down of a SwiGLU network, which has one output.
        """
        inputs = [x, *(matrix.output(0) for matrix in packed)]
        return self._factory.create("SparseLinear", inputs, {"rows": list(rows), "gated": gated})

    def stages(
        self, inputs: Sequence[ov.Output], matrices: Sequence[ov.Output], plan: Mapping[str, Any]
    ) -> ov.Node:
        """See PackedStages in csrc/extension.cpp."""
        holder = self._factory.create("PackedMatrices", list(matrices)).output(0)
        return self._factory.create("PackedStages", [inputs[0], holder, *inputs[1:]], dict(plan))

    def experts(
        self, x: ov.Output, packed: ov.Node, ends: ov.Output, rows: int, sizes: Sequence[int]
    ) -> ov.Node:
        """In place of a GroupedMatMul. `sizes` are those of the experts' packed matrices."""
        return self._factory.create(
            "PackedExperts", [x, packed.output(0), ends], {"rows": rows, "sizes": list(sizes)}
        )

    def rows(self, tokens: ov.Output, packed: ov.Node, width: int, *like: ov.Output) -> ov.Node:
        """The weights of the given rows, of an int8 matrix with a scale for each. `like` gives their type."""
        return self._factory.create("PackedRows", [tokens, packed.output(0), *like], {"width": width})


def _floats(values: Vector, size: int) -> np.ndarray:
    return np.broadcast_to(np.ravel(values), size).astype(np.float32)


def _packed_by(function: Any, *arguments: np.ndarray | int) -> np.ndarray:
    received = []
    function(
        *(
            np.ascontiguousarray(argument).ctypes
            if isinstance(argument, np.ndarray)
            else ctypes.c_size_t(argument)
            for argument in arguments
        ),
        _Receiver(lambda start, size: received.append(np.ctypeslib.as_array(start, (size,)).copy())),
    )
    if not received:
        raise MemoryError
    return received[0]

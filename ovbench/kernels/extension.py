"""The compiled extension, from Python: packing a matrix, and making the operation that multiplies by it."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov
from openvino.utils.node_factory import NodeFactory

from ovbench.kernels.build import KernelUnavailable

_Receiver = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint8), ctypes.c_size_t)


class Extension:
    def __init__(self, library: Path) -> None:
        self._functions = ctypes.CDLL(str(library))
        self._functions.ovbench_sparse_path.restype = ctypes.c_char_p
        self._factory = NodeFactory()
        self._factory.add_extension(str(library))

    @property
    def path(self) -> str:
        """The instruction set that runs on this CPU."""
        name: str = self._functions.ovbench_sparse_path().decode()
        if name.startswith("!"):
            raise KernelUnavailable(name[1:])
        return name

    def pack(
        self,
        weights: np.ndarray,
        scales: np.ndarray | float,
        biases: np.ndarray | float = 0.0,
        multipliers: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """The bytes that stand for `(x * multipliers) @ (weights.T * scales) + biases`."""
        rows, inputs = weights.shape
        weights = np.ascontiguousarray(weights.astype(np.int8, casting="safe", copy=False))
        vectors = [
            np.ascontiguousarray(np.broadcast_to(np.ravel(values), size), np.float32)
            for values, size in ((scales, rows), (biases, rows), (multipliers, inputs))
        ]
        received = []
        self._functions.ovbench_sparse_pack(
            weights.ctypes,
            ctypes.c_size_t(rows),
            ctypes.c_size_t(inputs),
            *(vector.ctypes for vector in vectors),
            _Receiver(lambda start, size: received.append(np.ctypeslib.as_array(start, (size,)).copy())),
        )
        if not received:
            raise MemoryError
        return received[0]

    def linear(self, x: ov.Output, packed: Sequence[ov.Node], rows: Sequence[int]) -> ov.Node:
        """One operation for matrices that share their input and multipliers, with an output for each."""
        inputs = [x, *(matrix.output(0) for matrix in packed)]
        return self._factory.create("SparseLinear", inputs, {"rows": list(rows)})

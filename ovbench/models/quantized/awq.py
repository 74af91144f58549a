"""AWQ, 4 bits: GEMM is packed along the outputs in an order of its own, and GEMV along the inputs."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ovbench.models.quantized.integers import (
    Headers,
    Integers,
    Layer,
    Read,
    even_groups,
    group_size_of,
    misshapen,
    shape_of,
    unpack_words,
)
from ovbench.models.quantized.settings import FROM_TENSORS, Settings

_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def version_of(name: str, headers: Headers) -> str | None:
    weights, zeros, scales = (shape_of(name, part, headers) for part in ("qweight", "qzeros", "scales"))
    if scales != (zeros[0], 8 * zeros[-1]):
        return None
    return "gemv" if weights[0] == zeros[0] else "gemm" if weights[1] == zeros[1] else None


def describe(name: str, headers: Headers, settings: Settings) -> Layer:
    version = version_of(name, headers)
    if version is None:
        raise misshapen(name, "AWQ")
    settings.confirm("version", version, name)
    settings.confirm("bits", 4, name)
    (rows, words), scales = shape_of(name, "qweight", headers), shape_of(name, "scales", headers)
    if version == "gemv":
        return Layer(name, rows, 8 * words, 4, scales[1])  # Its groups are padded; `verify` counts them.
    layer = Layer(name, 8 * words, rows, 4, scales[0])
    settings.confirm("group_size", group_size_of(layer, settings), name)
    return layer


def verify(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> None:
    if settings.values["version"] == "gemv":
        settings.confirm(
            "group_size", group_size_of(_without_padding(layer, read("scales")), settings), layer.name
        )
    settings.learn("zero_point", True, FROM_TENSORS)


def load(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> Integers:
    codes, zeros, scales = unpack_words(read("qweight"), 4), unpack_words(read("qzeros"), 4), read("scales")
    if settings.values["version"] == "gemv":
        layer = _without_padding(layer, scales)
        zeros, scales = zeros[:, : layer.groups], scales[:, : layer.groups]
    else:
        codes, zeros = (
            part.reshape(-1, 8)[:, _NIBBLE_OF_COLUMN].reshape(part.shape).T for part in (codes, zeros)
        )
        scales = scales.T
    return Integers(4, codes, scales, zeros, even_groups(layer, group_size_of(layer, settings)))


def _without_padding(layer: Layer, scales: np.ndarray) -> Layer:
    return dataclasses.replace(layer, groups=int(np.flatnonzero(scales.any(axis=0)).max(initial=0)) + 1)

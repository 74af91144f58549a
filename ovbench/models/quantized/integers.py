"""A quantized matrix in one form, whatever format it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ovbench.models.quantized.settings import Settings
from ovbench.models.views import Header
from ovbench.system.errors import InputError

Headers = Mapping[str, Header]
Read = Callable[[str], np.ndarray]  # A layer's tensor, by the last part of its name. bf16 comes as f32.


@dataclass(frozen=True)
class Layer:
    """What the headers tell."""

    name: str
    outputs: int
    inputs: int
    bits: int | None  # None for floats that are only stored sparsely.
    groups: int = 1


@dataclass(frozen=True)
class Integers:
    """W[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g]) * factors[k], with g = group_of[k]. Codes are
    unsigned."""

    bits: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    group_of: np.ndarray
    factors: np.ndarray | None = None
    input_range: tuple[float, float] | None = None  # Of static int8 activations.
    per_token_input: bool = False

    def dequantized(self) -> np.ndarray:
        weights = self.codes.astype(np.float32)
        weights -= self.zeros[:, self.group_of]
        weights *= self.scales[:, self.group_of]
        return weights if self.factors is None else np.multiply(weights, self.factors, out=weights)


class Format(Protocol):
    """A module that reads one format."""

    def describe(self, name: str, headers: Headers, settings: Settings) -> Layer:
        """Also holds the shapes against the settings, and adds those that they lack."""

    def verify(self, layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> None:
        """The checks that need the layer's small tensors."""

    def load(
        self, layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings
    ) -> Integers | np.ndarray: ...


def unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """The fields along the last axis of 32-bit words, lowest bits first. They may run on across words."""
    content = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [(content >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(*words.shape[:-1], -1)
    stream = np.unpackbits(content, axis=-1, bitorder="little")
    count = stream.shape[-1] // bits
    return sum(
        (stream[..., bit : count * bits : bits] << bit for bit in range(1, bits)),
        stream[..., : count * bits : bits],
    )


def even_groups(layer: Layer, group_size: int) -> np.ndarray:
    return np.arange(layer.inputs) // (group_size if layer.groups > 1 else layer.inputs)


def group_size_of(layer: Layer, settings: Settings) -> int:
    """-1 for one group. The last group may be short, so the settings win when they fit."""
    declared = settings.values.get("group_size")
    if isinstance(declared, int) and declared > 0 and -(-layer.inputs // declared) == layer.groups:
        return declared
    if layer.groups == 1:
        return -1
    sizes = (
        [layer.inputs // layer.groups]
        if layer.inputs % layer.groups == 0
        else [2**power for power in range(1, 16)]
    )
    size = next((size for size in sizes if -(-layer.inputs // size) == layer.groups), None)
    if size is None:
        raise InputError(
            f"{layer.name} has {layer.groups} groups of scales for {layer.inputs} inputs, "
            "which no group size gives."
        )
    return size


def require_valid_groups(layer: Layer, group_of: np.ndarray, group_size: int) -> None:
    if not np.array_equal(np.sort(group_of), even_groups(layer, group_size)):
        raise InputError(
            f"The g_idx of {layer.name} does not deal its {layer.inputs} inputs into {layer.groups} even "
            "groups, so its order cannot be reconstructed. Download the checkpoint again, or use another."
        )


def shape_of(name: str, part: str, headers: Headers) -> tuple[int, ...]:
    if f"{name}.{part}" not in headers:
        raise InputError(
            f"The checkpoint lacks the tensor {name}.{part}. Check that all its files are there."
        )
    return headers[f"{name}.{part}"].shape


def misshapen(name: str, format_name: str) -> InputError:
    return InputError(
        f"The tensors of {name} do not have the shapes of {format_name}. "
        "Check that the config and the weights belong together."
    )

"""compressed-tensors, as llm-compressor writes it: integer weights, packed or not, and either behind a
bitmask."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ovbench.models.quantized.integers import (
    Headers,
    Integers,
    Layer,
    Read,
    even_groups,
    group_size_of,
    misshapen,
    require_valid_groups,
    shape_of,
    unpack_words,
)
from ovbench.models.quantized.settings import FROM_TENSORS, Settings, unreadable
from ovbench.system.errors import InputError

MARKS = ("weight_packed", "weight_scale", "compressed")
_NAME = "compressed-tensors"


def describe(name: str, headers: Headers, settings: Settings) -> Layer:
    """Packed and masked layers keep their true width in a tensor, so `inputs` may be a little more."""
    schemes = _schemes(settings, "weights")
    if any(scheme.get("type", "int") != "int" or scheme.get("strategy") == "block" for scheme in schemes):
        raise unreadable("The checkpoint", "compressed-tensors with FP4 weights, or integers in blocks")
    stored = next(
        (part for part in ("weight_packed", "bitmask", "weight") if f"{name}.{part}" in headers), "weight"
    )
    outputs, width = shape_of(name, stored, headers)
    width *= 8 if stored == "bitmask" else 1
    if stored == "bitmask":
        settings.learn("sparsity", "bitmask", FROM_TENSORS)
    is_integer = (
        stored == "weight_packed"
        or headers[f"{name}.{'compressed' if stored == 'bitmask' else stored}"].dtype == "I8"
    )
    if not is_integer:
        if f"{name}.weight_scale" in headers:
            raise unreadable("The checkpoint", "compressed-tensors with scales beside float weights")
        return Layer(name, outputs, width, None)
    scales = (*shape_of(name, "weight_scale", headers), 1, 1)
    if scales[0] not in (1, outputs):
        raise misshapen(name, _NAME)
    return Layer(name, outputs, width, 0 if stored == "weight_packed" else 8, scales[1])


def exact(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> Layer:
    """With the width and the bits that its small tensors give."""
    if has("bitmask"):
        return Layer(layer.name, layer.outputs, int(read("shape").ravel()[1]), layer.bits, layer.groups)
    declared = [scheme.get("num_bits") for scheme in _schemes(settings, "weights")]
    if layer.bits != 0:  # W4A8 has its 4-bit values in int8.
        narrow = sorted(bits for bits in declared if layer.bits and bits and bits < 8)
        extent = max(-int(read("weight").min()), int(read("weight").max()) + 1) if narrow else 0
        return dataclasses.replace(
            layer, bits=next((bits for bits in narrow if extent <= 2 ** (bits - 1)), layer.bits)
        )
    inputs = int(read("weight_shape")[1])
    bits = next(
        (bits for bits in (*declared, 4, 8, 2) if bits and layer.inputs in _word_counts(inputs, bits)), None
    )
    if not bits or not 2 <= bits <= 8:
        raise misshapen(layer.name, _NAME)
    return Layer(layer.name, layer.outputs, inputs, bits, layer.groups)


def verify(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> None:
    if layer.bits is None:
        return
    size, schemes = group_size_of(layer, settings), _schemes(settings, "weights")
    fitting = [
        scheme
        for scheme in schemes
        if (scheme.get("num_bits") == layer.bits or not has("weight_packed"))
        and layer.groups
        == (-(-layer.inputs // scheme["group_size"]) if (scheme.get("group_size") or 0) > 0 else 1)
    ]
    if schemes and not fitting:
        raise InputError(
            f"{layer.name} has {layer.bits} bits and group size {size}, which no config_groups entry of "
            "config.json gives. Check that the config and the weights belong together."
        )
    origin = "config.json" if fitting else FROM_TENSORS
    settings.learn("bits", layer.bits, origin)
    settings.learn("group_size", size, origin)
    settings.learn("sym", not has("weight_zero_point"), origin)
    for scheme in _schemes(settings, "input_activations"):
        settings.learn(
            "activations",
            f"{scheme.get('num_bits')} bits, {'dynamic' if scheme.get('dynamic') else 'static'}",
            origin,
        )
    if (
        fitting
        and not any(scheme.get("symmetric", True) for scheme in fitting)
        and not has("weight_zero_point")
    ):
        raise InputError(
            f"config.json says asymmetric, but {layer.name} has no zero points. Save the checkpoint again."
        )
    if (order := _order(has, read)) is not None:
        require_valid_groups(layer, order, size)
        settings.learn("desc_act", True, FROM_TENSORS)
    elif (
        layer.groups > 1 and fitting and all(scheme.get("actorder") in ("group", True) for scheme in fitting)
    ):
        raise InputError(
            f"config.json says act-order, but {layer.name} has no g_idx, "
            "so its order cannot be reconstructed."
        )


def load(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> Integers | np.ndarray:
    values = (
        _unmasked(layer, read)
        if has("bitmask")
        else read("weight_packed" if has("weight_packed") else "weight")
    )
    if layer.bits is None:
        return values.astype(np.float32)
    middle, shape = 2 ** (layer.bits - 1), (layer.outputs, layer.groups)
    codes = (
        _unpacked(values, layer.bits, layer.inputs)
        if has("weight_packed")
        else values.view(np.uint8) + np.uint8(middle)
    )
    zeros = np.full(1, middle, np.uint8)
    if has("weight_zero_point"):
        stored = read("weight_zero_point")
        is_packed = stored.dtype == np.int32 and has("weight_packed")
        zeros = (
            _unpacked(stored.T, layer.bits, layer.outputs).T
            if is_packed
            else (stored.astype(np.int16) + middle).astype(np.uint8)
        )
    scales, zeros = (
        np.broadcast_to(part.reshape(-1, layer.groups), shape)
        for part in (read("weight_scale"), zeros.repeat(layer.groups) if zeros.size == 1 else zeros)
    )
    order = _order(has, read)
    group_of = even_groups(layer, group_size_of(layer, settings)) if order is None else order
    input_range = None
    if has("input_scale") and read("input_scale").size == 1:
        step, zero = (
            read("input_scale").item(),
            read("input_zero_point").item() if has("input_zero_point") else 0,
        )
        input_range = ((-128 - zero) * step, (127 - zero) * step)
    per_token = input_range is None and bool(_schemes(settings, "input_activations"))
    return Integers(layer.bits, codes, scales, zeros, group_of, None, input_range, per_token)


def _word_counts(count: int, bits: int) -> tuple[int, int]:
    """Where fields run on across words, and where each word holds whole ones, as older versions have it."""
    return -(-count * bits // 32), -(-count // (32 // bits))


def _unpacked(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    if words.shape[-1] == _word_counts(count, bits)[0]:
        return unpack_words(words, bits)[:, :count]
    return unpack_words(words[..., None], bits).reshape(len(words), -1)[:, :count]


def _schemes(settings: Settings, kind: str) -> list[dict[str, Any]]:
    groups = settings.values.get("config_groups") or {}
    return [group[kind] for group in groups.values() if isinstance(group, dict) and group.get(kind)]


def _order(has: Callable[[str], bool], read: Read) -> np.ndarray | None:
    """A g_idx that was never filled in holds -1."""
    return order if has("weight_g_idx") and (order := read("weight_g_idx")).min() >= 0 else None


def _unmasked(layer: Layer, read: Read) -> np.ndarray:
    kept = np.unpackbits(read("bitmask"), axis=-1, count=layer.inputs, bitorder="little").astype(bool)
    values = read("compressed").ravel()
    if values.size != np.count_nonzero(kept):
        raise misshapen(layer.name, _NAME)
    matrix = np.zeros(kept.shape, values.dtype)
    matrix[kept] = values
    return matrix

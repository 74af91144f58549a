"""The `keep` recipe: a checkpoint's own integers, scales and zero points, without rounding again."""

import dataclasses

import numpy as np

from ovbench.compress.encoded import PER_TOKEN, Encoded, InputQuantizer
from ovbench.compress.hollow import EmbeddingSlot, Slot, Weights
from ovbench.compress.quantize import encode_weights
from ovbench.compress.recipe import Quantize
from ovbench.sources.quantized.checkpoint import QuantizedCheckpoint
from ovbench.sources.quantized.integers import Integers


def encode_as_stored(slot: Slot, weights: Weights, settings: Quantize, *, in_block: bool) -> Encoded:
    if not isinstance(weights, QuantizedCheckpoint):
        return encode_weights(slot, None)
    integers = weights.integers(slot.stored_as)
    if integers is None and settings.int8_ends and not in_block:
        return encode_weights(slot, Quantize(scheme="int8"))
    if integers is None:
        narrow = {"F16": Quantize(scheme="fp16"), "BF16": Quantize(scheme="bf16")}
        return encode_weights(slot, narrow.get(weights.matrix_type(slot.stored_as)))
    encoded = encode_integers(integers)
    if isinstance(slot, EmbeddingSlot) and encoded.order is not None:
        return encode_weights(slot, None)  # A table has no input to put in order.
    is_plain_int8 = encoded.values.dtype == np.int8 and encoded.values.ndim == 2
    if (
        settings.int8_activations
        and in_block
        and is_plain_int8
        and (integers.input_range or integers.per_token_input)
    ):
        quantizer = InputQuantizer(*integers.input_range) if integers.input_range else PER_TOKEN
        return dataclasses.replace(encoded, scale=integers.scales.astype(np.float32), quantizer=quantizer)
    return encoded


def encode_integers(layer: Integers) -> Encoded:
    """Act-order becomes a permutation of the input, which puts each group's weights side by side."""
    codes, scales, zeros, factors = layer.codes, layer.scales, layer.zeros, layer.factors
    order = None
    if (np.diff(layer.group_of) < 0).any():
        order = np.argsort(layer.group_of, kind="stable").astype(np.int32)
        codes, factors = codes[:, order], None if factors is None else factors[order]
    if scales.shape[1] > 1:
        # OpenVINO wants groups of one size, so a short last one divides them all.
        size = int(np.gcd.reduce(np.bincount(layer.group_of)))
        owners = np.sort(layer.group_of)[::size]
        codes, scales, zeros = (
            codes.reshape(len(codes), -1, size),
            scales[:, owners, None],
            zeros[:, owners, None],
        )
    with np.errstate(over="ignore"):
        halved = scales.astype(np.float16)
    scales = halved if np.array_equal(halved, scales) else scales.astype(np.float32)
    middle = 2 ** (layer.bits - 1)
    # OpenVINO has no fast 3-bit kernels, and no signed 2-bit type.
    if layer.bits == 2 or (zeros != middle).any():
        return Encoded(codes, scales, zeros, {2: "u2", 3: "u4", 4: "u4", 8: "u8"}[layer.bits], order, factors)
    signed = codes - np.uint8(middle)
    if layer.bits == 8:
        return Encoded(signed.view(np.int8), scales, None, None, order, factors)
    return Encoded(signed & 15, scales, None, "i4", order, factors)

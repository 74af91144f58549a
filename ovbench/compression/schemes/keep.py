"""A checkpoint's own integers, scales and zero points, without rounding again."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from ovbench.artifacts.manifest import LayerAudit
from ovbench.compression.schemes.base import Scheme
from ovbench.compression.schemes.encoded import PER_TOKEN, Encoded, InputQuantizer, round_rows
from ovbench.compression.schemes.floats import Bf16, Fp16
from ovbench.models.quantized.checkpoint import QuantizedCheckpoint
from ovbench.models.quantized.integers import Integers
from ovbench.models.sizes import Widths

if TYPE_CHECKING:
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Slot

_FLOAT_ACTIVATIONS = (
    "Its activations stay float, as its full-range weights can saturate int8 kernels without VNNI. "
    "--set quantize.int8_activations=true keeps their quantization too."
)


class Keep(Scheme):
    scheme: Literal["keep"] = "keep"
    int8_activations: bool = Field(
        default=False, description="Also take over a W8A8 checkpoint's activation quantizers."
    )
    int8_ends: bool = Field(default=False, description="Round a float embedding and head to 8 bits.")

    keeps_checkpoint = True

    def widths(self, source_bits: int | None = None) -> Widths:
        return Widths(1.07 * max(4, source_bits) / 8 if source_bits else 2, 2)

    def require_keeps_zeros(self) -> None:
        raise ValueError("keep changes no weight, so it cannot follow pruning; use another scheme")

    def notes(self, model: MetaModel) -> list[str]:
        had_int8 = model.is_quantized and "activations" in model.source.declared_quantization().values
        narrow = model.weights.narrow_floats if isinstance(model.weights, QuantizedCheckpoint) else []
        widened = [
            f"Its {name} weights are widened to 16 bits. --recipe int8 or w4a8 is smaller." for name in narrow
        ]
        return widened + [_FLOAT_ACTIVATIONS] * (had_int8 and not self.int8_activations)

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        weights, in_block = model.weights, slot not in model.ends
        if not isinstance(weights, QuantizedCheckpoint):
            return super().encode_alone(model, slot, pruned=pruned)
        integers = weights.integers(slot.stored_as)
        if integers is None and self.int8_ends and not in_block:
            return round_rows(slot.matrix)
        if integers is None:
            as_stored = {"F16": Fp16, "BF16": Bf16}.get(weights.matrix_type(slot.stored_as), Scheme)
            return as_stored().encode_alone(model, slot, pruned=pruned)
        encoded = encode_integers(integers)
        if slot is model.embedding and encoded.order is not None:
            return super().encode_alone(model, slot, pruned=pruned)  # A table has no input to put in order.
        is_plain_int8 = (
            in_block and not slot.stack and encoded.values.dtype == np.int8 and encoded.values.ndim == 2
        )
        if self.int8_activations and is_plain_int8 and (integers.input_range or integers.per_token_input):
            quantizer = InputQuantizer(*integers.input_range) if integers.input_range else PER_TOKEN
            return dataclasses.replace(encoded, scale=integers.scales.astype(np.float32), quantizer=quantizer)
        return encoded

    def stored_type(self, layer: LayerAudit) -> str:
        return layer.weight_type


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
        return Encoded(
            codes,
            scales,
            zeros,
            "u2" if layer.bits == 2 else "u4" if layer.bits <= 4 else "u8",
            order,
            factors,
        )
    signed = codes - np.uint8(middle)
    if layer.bits > 4:
        return Encoded(signed.view(np.int8), scales, None, None, order, factors)
    return Encoded(signed & 15, scales, None, "i4", order, factors)

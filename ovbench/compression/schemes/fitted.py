"""4-bit weights that are fitted to the float model's outputs, block by block. `compression/fit` does that."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from ovbench.artifacts.manifest import Audit, LayerAudit
from ovbench.compression.schemes.base import LOGIT_COPIES, Encoding, Footprint
from ovbench.compression.schemes.encoded import Encoded, round_rows
from ovbench.compression.schemes.four_bit import FourBits, synthetic_factors
from ovbench.models.sizes import Widths
from ovbench.system.errors import InputError

if TYPE_CHECKING:
    import torch

    from ovbench.compression.fit.blocks import BlockFitter
    from ovbench.compression.schemes.observed import Observed
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Group, Slot

_FITTED_TOKENS = 16384  # That each layer's inputs are known from. Tuning uses all the windows.
_ERRORS = {"u8": 0.24, "i8": 0.02}  # Squared, over that of 4 bits. The first is of 5 bits.
_TUNING_BYTES = 30  # The counts before and during it, Adam's moments, the weight, its gradient and masks.


class FittedInt4(FourBits):
    scheme: Literal["int4-fitted"] = "int4-fitted"
    bits: float | None = Field(
        default=None,
        ge=4,
        le=9,
        description="The blocks' mean bits for a weight, with scales and zero points. What 4-bit weights "
        "leave over keeps some layers in 8 bits.",
    )
    damping: float = Field(
        default=0.05, gt=0, description="What is added to the Hessian's diagonal, as a share of it."
    )
    tuning_epochs: int = Field(
        default=1, ge=0, description="The passes that train each block's scales and rounding afterwards."
    )
    head: bool | None = Field(default=None, description="Also fit the 8-bit head to its inputs.")
    five_bits: bool | None = Field(
        default=None,
        description="Spend the spare bits on 5-bit layers too, counted as ovbench's kernel stores them.",
    )

    fits_blocks = True

    @property
    def needs_text(self) -> bool:
        return True

    @property
    def has_bits_to_spare(self) -> bool:
        return (self.bits or 0) > self._bits_in_groups

    def widths(self, source_bits: int | None = None) -> Widths:
        spare = max(0, (self.bits or 0) - self._bits_in_groups)
        return Widths(
            (self._bits_in_groups + spare * (4 if self.five_bits else 1)) / 8, 1
        )  # IR stores 5 bits as 8.

    def working_bytes(self, sizes: Footprint) -> int:
        fitting = (
            10 * sizes.block
            + 12 * sizes.largest_matrix
            + 4 * min(sizes.tokens, _FITTED_TOKENS) * (sizes.inputs + 3 * sizes.widest_input)
        )
        weighing = 4 * (sizes.head + LOGIT_COPIES * sizes.logits) if self.has_bits_to_spare else 0
        return max(fitting, weighing, _TUNING_BYTES * sizes.block * bool(self.tuning_epochs))

    def wider_types(self, sensitivity: Mapping[Slot, float]) -> dict[Slot, str]:
        """Spends what `bits` leaves over, each time on the layer that gains the most for its size."""
        spare = ((self.bits or 0) - self._bits_in_groups) * sum(slot.size for slot in sensitivity)
        ladder = [self.block_type, *["u8"] * bool(self.five_bits), "i8"]
        steps = []
        # The experts of a layer share one type, so they stay in 4 bits.
        for slot in (slot for slot in sensitivity if not slot.stack):
            for old, new in itertools.pairwise(ladder):
                cost = slot.size * (self._bits_of(new, slot.inputs) - self._bits_of(old, slot.inputs))
                gain = sensitivity[slot] * (_ERRORS.get(old, 1) - _ERRORS[new])
                steps.append((gain / cost, cost, slot, old, new))
        chosen: dict[Slot, str] = {}
        for _, cost, slot, old, new in sorted(steps, key=lambda step: -step[0]):
            if cost <= spare and chosen.get(slot, self.block_type) == old:
                spare, chosen[slot] = spare - cost, new
        return chosen

    def block_fitter(self, model: MetaModel, windows: torch.Tensor) -> BlockFitter:
        from ovbench.compression.fit.blocks import BlockFitter

        return BlockFitter(model, windows, self, _FITTED_TOKENS)

    def encode_together(
        self, model: MetaModel, groups: Sequence[Group], observed: Observed | None
    ) -> Encoding:
        """Only synthetic blocks come here. They spend the same bits, on their first layers."""
        types = self.wider_types({slot: slot.size for slot in model.block_slots})
        encoded: dict[Slot, Encoded] = {}
        for group in groups if groups[0][0] is not model.head else ():
            smooth = None if group[0].stack else synthetic_factors(group[0])
            for slot in group:
                if types.get(slot) == "i8":
                    encoded[slot] = replace(round_rows(slot.matrix), smooth=smooth)
                else:
                    ((_, rounded),) = self.round_plainly([slot], smooth, in_5_bits=slot in types)
                    encoded[slot] = rounded if self.tuning_epochs else _with_zero_points_in_scales(rounded)
        return Encoding(encoded, {})

    def stored_type(self, layer: LayerAudit) -> str:
        is_wider = layer.weight_type == "i8" or (
            layer.weight_type == "u8" and (layer.largest_integer or 0) < 32
        )
        return layer.weight_type if self.has_bits_to_spare and is_wider else super().stored_type(layer)

    def misses(self, audit: Audit) -> Iterator[str]:
        yield from super().misses(audit)
        layers = [layer for layer in audit.layers if not layer.is_head]
        spent = sum(
            self._bits_of(layer.weight_type, layer.shape[1]) * layer.parameters for layer in layers
        ) / sum(layer.parameters for layer in layers)
        if self.bits and spent > self.bits + 1e-9:
            yield f"its blocks take {spent:.2f} bits a weight, not {self.bits}"

    def require_fit(self, model: MetaModel, variant: str) -> None:
        super().require_fit(model, variant)
        if self.bits and self.bits < self._bits_in_groups:
            raise InputError(
                f"{variant}: groups of {self.group_size} alone take {self._bits_in_groups:g} bits a weight. "
                "Raise quantize.bits, or set it to null."
            )

    @property
    def _bits_in_groups(self) -> float:
        return self._bits_of(self.block_type, self.group_size)

    def _bits_of(self, element_type: str, inputs: int) -> float:
        """As IR stores them, or with `five_bits` as the kernel does. Tuned scales hold no zero points."""
        if element_type == "i8":
            return 8 + 32 / inputs
        zero_point = 0 if element_type == "i4" else 8 * bool(self.tuning_epochs) if self.five_bits else 4
        return (5 if element_type == "u8" else 4) + (16 + zero_point) / self.group_size


def _with_zero_points_in_scales(encoded: Encoded) -> Encoded:
    import torch

    from ovbench.compression.fit.grid import holding

    if encoded.zero_point is None:
        return encoded
    scales, zero_points = (torch.from_numpy(part) for part in (encoded.scale, encoded.zero_point))
    return replace(encoded, scale=holding(scales, zero_points, str(encoded.element_type)).half().numpy())

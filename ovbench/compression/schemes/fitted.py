"""4-bit weights that are fitted to the float model's outputs, block by block. `compression/fit` does that."""

from __future__ import annotations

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
_TUNING_BYTES = 30  # The counts before and during it, Adam's moments, the weight, its gradient and masks.


class FittedInt4(FourBits):
    scheme: Literal["int4-fitted"] = "int4-fitted"
    bits: float | None = Field(default=None, ge=4, le=9)
    damping: float = Field(default=0.05, gt=0)
    tuning_epochs: int = Field(default=1, ge=0)
    head: bool | None = None

    fits_blocks = True

    @property
    def needs_text(self) -> bool:
        return True

    @property
    def has_bits_to_spare(self) -> bool:
        return (self.bits or 0) > self._bits_in_groups

    def widths(self, source_bits: int | None = None) -> Widths:
        return Widths(max(self.bits or 0, self._bits_in_groups) / 8, 1)

    def working_bytes(self, sizes: Footprint) -> int:
        fitting = (
            10 * sizes.block
            + 12 * sizes.largest_matrix
            + 4 * min(sizes.tokens, _FITTED_TOKENS) * (sizes.inputs + 3 * sizes.widest_input)
        )
        weighing = 4 * (sizes.head + LOGIT_COPIES * sizes.logits) if self.has_bits_to_spare else 0
        return max(fitting, weighing, _TUNING_BYTES * sizes.block * bool(self.tuning_epochs))

    def widest_layers(self, sensitivity: Mapping[Slot, float]) -> set[Slot]:
        """Those that 8 bits help the most for their size, as far as `bits` allows."""
        spare, chosen = (
            ((self.bits or 0) - self._bits_in_groups) * sum(slot.size for slot in sensitivity),
            set(),
        )
        # The experts of a layer share one type, so they stay in 4 bits.
        for slot in sorted(
            (slot for slot in sensitivity if not slot.stack), key=lambda slot: -sensitivity[slot] / slot.size
        ):
            if (cost := (_bits_in_rows(slot.inputs) - self._bits_in_groups) * slot.size) <= spare:
                spare -= cost
                chosen.add(slot)
        return chosen

    def block_fitter(self, model: MetaModel, windows: torch.Tensor) -> BlockFitter:
        from ovbench.compression.fit.blocks import BlockFitter

        return BlockFitter(model, windows, self, _FITTED_TOKENS)

    def encode_together(
        self, model: MetaModel, groups: Sequence[Group], observed: Observed | None
    ) -> Encoding:
        """Only synthetic blocks come here. They spend the same bits, on their smallest layers."""
        narrow = set(model.block_slots) - self.widest_layers(dict.fromkeys(model.block_slots, 1.0))
        encoded: dict[Slot, Encoded] = {}
        for group in groups if groups[0][0] is not model.head else ():
            smooth = None if group[0].stack else synthetic_factors(group[0])
            encoded |= self.round_plainly([slot for slot in group if slot in narrow], smooth)
            encoded |= {
                slot: replace(round_rows(slot.matrix), smooth=smooth) for slot in group if slot not in narrow
            }
        return Encoding(encoded, {})

    def stored_type(self, layer: LayerAudit) -> str:
        return "i8" if self.has_bits_to_spare and layer.weight_type == "i8" else super().stored_type(layer)

    def misses(self, audit: Audit) -> Iterator[str]:
        yield from super().misses(audit)
        layers = [layer for layer in audit.layers if not layer.is_head]
        spent = sum(
            (_bits_in_rows(layer.shape[1]) if layer.weight_type == "i8" else self._bits_in_groups)
            * layer.parameters
            for layer in layers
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
        return 4 + (16 if self.symmetric else 20) / self.group_size


def _bits_in_rows(inputs: int) -> float:
    return 8 + 32 / inputs

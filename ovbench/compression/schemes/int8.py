"""8-bit weights with a scale for each row, and float activations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ovbench.compression.schemes.base import Scheme
from ovbench.compression.schemes.encoded import Encoded, round_rows

if TYPE_CHECKING:
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Slot


class Int8(Scheme):
    scheme: Literal["int8"] = "int8"
    overflow_fix: bool = True

    element_type = "i8"
    bytes_a_weight = 1
    integer_bits = 8

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        # Only ovbench's kernel makes integer products of them, and it is faster on 7 bits.
        return round_rows(slot.matrix, 63 if pruned and self.overflow_fix else 127)

"""4-bit weights in groups. The embedding and the head stay in 8 bits, as NNCF keeps them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from ovbench.artifacts.manifest import LayerAudit
from ovbench.compression.schemes.base import Encoding, Footprint, Scheme
from ovbench.compression.schemes.encoded import Encoded, round_rows
from ovbench.models.sizes import Widths
from ovbench.system.errors import Cause, InputError

if TYPE_CHECKING:
    from ovbench.compression.schemes.observed import Observed
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Group, Slot

_NNCF_COPIES = 10  # Of the float weights that it is given.
SAMPLES = 256  # NNCF averages each sample's tokens, so it learns most from many short samples.
_GPTQ_TOKENS = 32 * SAMPLES


class FourBits(Scheme):
    group_size: int = Field(
        default=64,
        ge=2,
        multiple_of=2,
        description="The inputs that share a scale. It must divide every layer's inputs.",
    )
    symmetric: bool = Field(default=False, description="Use no zero points.")

    integer_bits: ClassVar[int | None] = 4

    @property
    def block_type(self) -> str:
        return "i4" if self.symmetric else "u4"

    def require_fit(self, model: MetaModel, variant: str) -> None:
        for slot in model.block_slots:
            if slot.inputs % self.group_size:
                divisor = int(np.gcd.reduce([slot.inputs for slot in model.block_slots] + [128]))
                raise InputError(
                    f"{variant}: the group size {self.group_size} does not divide the {slot.inputs} inputs "
                    f"of {slot.name}. Use --set quantize.group_size={divisor}.",
                    Cause.BAD_SHAPE,
                )

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        return round_rows(slot.matrix)

    def stored_type(self, layer: LayerAudit) -> str:
        return "i8" if layer.is_head else self.block_type

    def round_plainly(
        self, slots: Sequence[Slot], smooth: np.ndarray | None = None, *, in_5_bits: bool = False
    ) -> Iterator[tuple[Slot, Encoded]]:
        """Even steps around zero, in the types that NNCF writes. NF4 reads these codes as its own levels."""
        element_type, half = ("u8", 15) if in_5_bits else (self.block_type, 7)
        for slot in slots:
            rounded = round_rows(slot.matrix.reshape(-1, self.group_size), half)
            assert rounded.scale is not None
            codes = rounded.values.reshape(slot.outputs, -1, self.group_size).view(np.uint8)
            scale = rounded.scale.reshape(slot.outputs, -1, 1) * (7 if self.block_type == "nf4" else 1)
            # Zero points that were all alike would become one number, which real ones never do.
            zero_point = (
                _random(slot).integers(half, half + 2, scale.shape, np.uint8)
                if element_type[0] == "u"
                else None
            )
            codes += 7 * (self.block_type == "nf4") if zero_point is None else zero_point
            yield (
                slot,
                Encoded(
                    codes & (2 * half + 1), scale.astype(np.float16), zero_point, element_type, smooth=smooth
                ),
            )


class Int4(FourBits):
    scheme: Literal["int4", "nf4"] = "int4"
    awq: bool = Field(default=False, description="Use NNCF's activation-aware scaling (AWQ).")
    scale_estimation: bool = Field(default=False, description="Use NNCF's scale estimation.")
    gptq: bool = Field(default=False, description="Use NNCF's GPTQ.")

    @property
    def needs_text(self) -> bool:
        return self.awq or self.scale_estimation or self.gptq

    @property
    def observed_tokens(self) -> int:
        return _GPTQ_TOKENS if self.gptq else SAMPLES

    def widths(self, source_bits: int | None = None) -> Widths:
        return Widths(0.5 + 2.5 / self.group_size, 1)

    def working_bytes(self, sizes: Footprint) -> int:
        return 5 * sizes.block + 4 * _NNCF_COPIES * sizes.largest_matrix

    def require_keeps_zeros(self) -> None:
        if self.gptq:
            raise ValueError("GPTQ would fill the pruned weights in again; set gptq to false")
        if self.block_type != "i4":
            raise ValueError("this would not store pruned weights as zeros; use int4 with symmetric: true")

    def encode_together(
        self, model: MetaModel, groups: Sequence[Group], observed: Observed | None
    ) -> Encoding:
        from ovbench.compression.schemes.nncf_4bit import compress_group

        encoded: dict[Slot, Encoded] = {}
        methods = self.model_dump(include={"awq", "scale_estimation", "gptq"})
        for group in groups if groups[0][0] is not model.head else ():
            if model.source.synthetic:
                encoded |= self.round_plainly(group, synthetic_factors(group[0]) if self.awq else None)
            else:
                tokens = observed.tokens(group) if observed and self.needs_text else None
                size = 2 if group[0].stack else len(group)  # One expert at a time, for the memory's sake.
                for start in range(0, len(group), size):
                    encoded |= compress_group(
                        group[start : start + size],
                        tokens,
                        SAMPLES,
                        self.block_type,
                        self.group_size,
                        **methods,
                    )
        return Encoding(encoded, {})


class Nf4(Int4):
    scheme: Literal["nf4"] = "nf4"

    integer_bits = None

    @property
    def block_type(self) -> str:
        return "nf4"


def synthetic_factors(slot: Slot) -> np.ndarray:
    return _random(slot).uniform(0.9, 1.1, slot.inputs).astype(np.float32)


def _random(slot: Slot) -> np.random.Generator:
    from ovbench.models.synthetic import seed_of

    return np.random.default_rng(seed_of(slot.name))

"""16-bit floats."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from ovbench.compression.schemes.base import Scheme
from ovbench.compression.schemes.encoded import Encoded
from ovbench.system.errors import InputError

if TYPE_CHECKING:
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Slot


class Fp16(Scheme):
    scheme: Literal["fp16"] = "fp16"

    element_type = "f16"
    bytes_a_weight = 2

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        if max(slot.matrix.max(), -slot.matrix.min()) > float(np.finfo(np.float16).max):
            raise InputError(f"{slot.name} has weights beyond the range of fp16. Use the bf16 recipe.")
        return Encoded(slot.matrix.half().cpu().numpy())


class Bf16(Scheme):
    scheme: Literal["bf16"] = "bf16"

    element_type = "bf16"
    bytes_a_weight = 2

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        import torch

        return Encoded(slot.matrix.bfloat16().view(torch.uint16).cpu().numpy(), element_type="bf16")

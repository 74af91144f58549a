"""8-bit weights, and 8-bit activations in the layers that tolerate them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from ovbench.artifacts.manifest import LARGEST_SAFE_INTEGER, Audit
from ovbench.compression.schemes.base import LOGIT_COPIES, Encoding, Footprint, Scheme
from ovbench.compression.schemes.encoded import PER_TOKEN, Encoded, InputQuantizer, round_rows
from ovbench.models.sizes import Widths
from ovbench.system.yaml_files import Fraction

if TYPE_CHECKING:
    from ovbench.compression.schemes.observed import Observed
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Group, Slot

# Each call of NNCF has a fixed cost, and takes several times the memory of the weights that it is given.
_BATCH_WEIGHTS = 32_000_000
_NNCF_COPIES = 4


class W8a8(Scheme):
    scheme: Literal["w8a8", "w8a8-dynamic"] = "w8a8"
    smooth_alpha: Fraction = Field(
        default=0.5,
        ge=0,
        le=1,
        description="How much of the activations' range SmoothQuant moves into the weights.",
    )
    overflow_fix: bool = Field(
        default=True,
        description="Use 7-bit weights where activations are int8, and in pruned layers. Full-range ones "
        "can saturate on a CPU without VNNI.",
    )
    max_activation_error: Fraction = Field(
        default=0.015, ge=0, description="A layer that measures worse than this keeps float activations."
    )

    element_type = "i8"
    integer_bits = 8
    observes_head = True
    measures_activations = True

    @property
    def needs_text(self) -> bool:
        return True

    def widths(self, source_bits: int | None = None) -> Widths:
        return Widths(1, 1, unties_head=self.observes_head)

    def working_bytes(self, sizes: Footprint) -> int:
        batch = max(sizes.largest_matrix, min(sizes.block, _BATCH_WEIGHTS))
        for_head = 4 * sizes.head + 4 * max(_NNCF_COPIES * sizes.head, LOGIT_COPIES * sizes.logits)
        return max(for_head, 5 * sizes.block + 4 * _NNCF_COPIES * batch)

    def encode_together(
        self, model: MetaModel, groups: Sequence[Group], observed: Observed | None
    ) -> Encoding:
        if not observed or (groups[0][0] is model.head and not self.observes_head):
            return Encoding({}, {})
        if model.source.synthetic:
            return Encoding(self._unmeasured(observed, model.source.float_activations), {})
        return self._measured(observed)

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        # A layer that stays float has huge inputs, which need all 8 bits. Experts have no other choice.
        return round_rows(slot.matrix, 63 if slot.stack and pruned and self.overflow_fix else 127)

    def misses(self, audit: Audit) -> Iterator[str]:
        yield from super().misses(audit)
        for layer in audit.layers:
            if self.overflow_fix and layer.can_saturate:
                yield f"{layer.name} has weights beyond {LARGEST_SAFE_INTEGER}, which can saturate"
        if not audit.int8_activation_share:
            yield "no layer measured as fit for int8 activations; raise quantize.max_activation_error"

    def _with_quantizer(self, static: Encoded) -> Encoded:
        return static

    def _measured(self, observed: Observed) -> Encoding:
        from ovbench.compression.schemes.nncf_w8a8 import quantize_groups
        from ovbench.compression.schemes.sensitivity import activation_error

        static: dict[Slot, Encoded] = {}
        for batch in _batches(groups := [group for group in observed.groups if not group[0].stack]):
            extremes = {group: observed.extremes[group] for group in batch}
            static |= quantize_groups(extremes, self.smooth_alpha, self.overflow_fix)
        found = Encoding({}, {})
        for group in groups:
            layers = {slot: self._with_quantizer(static[slot]) for slot in group}
            error = activation_error(
                group, layers[group[0]], observed.forward, observed.probes, observed.distance
            )
            found.activation_errors.update({slot.name: round(error, 5) for slot in group})
            if error <= self.max_activation_error:
                found.layers.update(layers)
        return found

    def _unmeasured(self, observed: Observed, keep_float: Sequence[str]) -> dict[Slot, Encoded]:
        """SmoothQuant's formula and plain rounding, for all layers but those that the card names."""
        encoded, alpha = {}, self.smooth_alpha
        for group, windows in observed.extremes.items():
            slots = [slot for slot in group if not slot.stack and not any(map(slot.is_named, keep_float))]
            if not slots:
                continue
            seen = np.concatenate(windows)
            largest_weights = np.max([slot.matrix.amax(0).cpu().numpy() for slot in slots], axis=0)
            smooth = largest_weights.clip(1e-5) ** (1 - alpha) / np.abs(seen).max(axis=0).clip(1e-5) ** alpha
            low, high = float((seen * smooth).min(initial=0)), float((seen * smooth).max(initial=1e-5))
            quantizer, smooth = InputQuantizer.covering(low, high), smooth.astype(np.float32)
            for slot in slots:
                rounded = round_rows(slot.matrix, 63 if self.overflow_fix else 127, 1 / smooth)
                encoded[slot] = self._with_quantizer(
                    dataclasses.replace(rounded, smooth=smooth, quantizer=quantizer)
                )
        return encoded


class W8a8Dynamic(W8a8):
    """The same smoothing and weights, with a range for each token instead of the calibrated one."""

    scheme: Literal["w8a8-dynamic"] = "w8a8-dynamic"

    observes_head = False  # Scales for each token would keep it from being given the last token alone.

    def _with_quantizer(self, static: Encoded) -> Encoded:
        return dataclasses.replace(static, quantizer=PER_TOKEN)


def _batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    batch: list[Group] = []
    for group in groups:
        if batch and sum(slot.size for member in (*batch, group) for slot in member) > _BATCH_WEIGHTS:
            yield batch
            batch = []
        batch.append(group)
    yield batch

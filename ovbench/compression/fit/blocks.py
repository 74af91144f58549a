"""Rounds the layers of one block in turn, each on the inputs that the rounded ones before it give."""

from collections.abc import Sequence

import torch

from ovbench.compression.fit.feedback import Feedback
from ovbench.compression.fit.grid import grid_of_groups, grid_of_rows
from ovbench.compression.fit.harm import estimate_harm
from ovbench.compression.fit.head import fit_head
from ovbench.compression.fit.tuning import Rounded, tune_block
from ovbench.compression.schemes.encoded import Encoded
from ovbench.compression.schemes.fitted import FITTED_TOKENS, FittedInt4
from ovbench.models.activations import Activations
from ovbench.models.hollow import HollowModel
from ovbench.models.slots import Block, Group, Slot, tapped


class BlockFitter:
    def __init__(self, model: HollowModel, windows: torch.Tensor, scheme: FittedInt4) -> None:
        self._scheme, self._windows = scheme, max(1, FITTED_TOKENS // windows.shape[1])
        harm = estimate_harm(model, windows, scheme.group_size) if scheme.has_bits_to_spare else {}
        self._in_8_bits = scheme.widest_layers(harm)

    def fit(
        self, block: Block, activations: Activations, dense: Activations, float_hidden: Sequence[torch.Tensor]
    ) -> dict[Slot, Encoded]:
        """Leaves the block rounded. It is to do what it now does on `float_hidden`, and its zeros stay."""
        expected: dict[Slot, list[torch.Tensor]] = {group[0]: [] for group in block.groups}
        with tapped({slot: seen.append for slot, seen in expected.items()}):
            for hidden in float_hidden[: self._windows]:
                activations.run(block, hidden)
        rounded: dict[Slot, Rounded] = {}
        for group in block.groups:
            feedback = self._feedback(block, group, activations, expected.pop(group[0]))
            for slot in group:
                rounded[slot] = self._round(slot, feedback)
                slot.values = rounded[slot].weights
        if self._scheme.tuning_epochs and len(activations.hidden) > 1:
            rounded |= tune_block(block, rounded, activations, dense, self._scheme.tuning_epochs)
        for slot, own in rounded.items():
            slot.values = own.weights
        return {slot: own.grid.encode(own.counts) for slot, own in rounded.items()}

    @property
    def fits_head(self) -> bool:
        return bool(self._scheme.head)

    def fit_head(self, head: Slot, activations: Activations) -> Encoded:
        inputs = [
            activations.head_input(hidden).flatten(0, -2) for hidden in activations.hidden[: self._windows]
        ]
        return fit_head(head.matrix, torch.cat(inputs), self._scheme.damping)

    def _feedback(
        self, block: Block, group: Group, activations: Activations, expected: list[torch.Tensor]
    ) -> Feedback:
        hessian, drift = (expected[0].new_zeros(group[0].inputs, group[0].inputs) for _ in range(2))
        for hidden, in_floats in zip(activations.hidden, expected, strict=False):
            x = activations.input_of(group[0], block, hidden).flatten(0, -2)
            hessian.addmm_(x.t(), x)
            drift.addmm_((in_floats.flatten(0, -2) - x).t(), x)
        return Feedback.of(hessian, drift, self._scheme.damping)

    def _round(self, slot: Slot, feedback: Feedback) -> Rounded:
        scheme, is_kept, aim = self._scheme, slot.matrix != 0, feedback.aim(slot.matrix)
        if slot in self._in_8_bits:
            grid = grid_of_rows(aim * is_kept)
        else:
            grid = grid_of_groups(aim * is_kept, feedback.importance, scheme.group_size, scheme.block_type)
        return Rounded(grid, feedback.round(aim, grid, is_kept), is_kept)

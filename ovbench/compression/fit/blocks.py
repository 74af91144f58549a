"""Rounds the layers of one block in turn, each on the inputs that the rounded ones before it give."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from ovbench.compression.fit.gptq import Gptq, HeldOut
from ovbench.compression.fit.grid import grid_of_groups, grid_of_rows
from ovbench.compression.fit.head import fit_head
from ovbench.compression.fit.sensitivity import estimate_sensitivity
from ovbench.compression.fit.tuning import Rounded, tune_block
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Block, Group, Slot, tapped

_HELD_OUT_TOKENS = 1024


class Fitting(Protocol):
    """The settings of the scheme."""

    @property
    def group_size(self) -> int: ...

    @property
    def damping(self) -> float: ...

    @property
    def tuning_epochs(self) -> int: ...

    @property
    def head(self) -> bool | None: ...

    @property
    def block_type(self) -> str: ...

    @property
    def has_bits_to_spare(self) -> bool: ...

    def widest_layers(self, sensitivity: Mapping[Slot, float]) -> set[Slot]: ...


class BlockFitter:
    def __init__(self, model: MetaModel, windows: torch.Tensor, scheme: Fitting, tokens: int) -> None:
        count, length = windows.shape
        self._scheme = scheme
        self._held_out = max(1, min(count // 8, _HELD_OUT_TOKENS // length)) if count > 1 else 0
        self._windows = min(count - self._held_out, max(1, tokens // length))
        sensitivity = (
            estimate_sensitivity(model, windows, scheme.group_size) if scheme.has_bits_to_spare else {}
        )
        self._in_8_bits = scheme.widest_layers(sensitivity)

    def fit(
        self, block: Block, activations: Activations, dense: Activations, float_hidden: Sequence[torch.Tensor]
    ) -> dict[Slot, Encoded]:
        """Leaves the block rounded. It is to do what it now does on `float_hidden`, and its zeros stay."""
        expected: dict[Slot, list[torch.Tensor]] = {group[0]: [] for group in block.groups}
        with tapped({slot: seen.append for slot, seen in expected.items()}):
            for hidden in float_hidden[: self._windows + self._held_out]:
                activations.run(block, hidden)
        rounded: dict[Slot, Rounded] = {}
        for group in block.groups:
            gptq, held_out = self._gptq(block, group, activations, expected.pop(group[0]))
            for slot in group:
                rounded[slot] = self._round(slot, gptq, held_out)
                slot.values = rounded[slot].weights
        if self._scheme.tuning_epochs and len(activations.hidden) > 1:
            rounded |= tune_block(block, rounded, activations, dense, self._scheme.tuning_epochs)
        for slot, rounding in rounded.items():
            slot.values = rounding.weights
        return {slot: rounding.grid.encode(rounding.counts) for slot, rounding in rounded.items()}

    @property
    def fits_head(self) -> bool:
        return bool(self._scheme.head)

    def fit_head(self, head: Slot, activations: Activations) -> Encoded:
        inputs = [
            activations.head_input(hidden).flatten(0, -2) for hidden in activations.hidden[: self._windows]
        ]
        return fit_head(head.matrix, torch.cat(inputs), self._scheme.damping)

    def _gptq(
        self, block: Block, group: Group, activations: Activations, expected: list[torch.Tensor]
    ) -> tuple[Gptq, HeldOut | None]:
        hessian, drift = (expected[0].new_zeros(group[0].inputs, group[0].inputs) for _ in range(2))
        pairs = (
            (activations.input_of(group[0], block, hidden).flatten(0, -2), in_floats.flatten(0, -2))
            for hidden, in_floats in zip(activations.hidden, expected, strict=False)
        )
        for x, in_floats in itertools.islice(pairs, self._windows):
            hessian.addmm_(x.t(), x)
            drift.addmm_((in_floats - x).t(), x)
        rest = [torch.cat(side) for side in zip(*pairs, strict=True)]
        return Gptq.of(hessian, drift, self._scheme.damping), HeldOut(*rest) if rest else None

    def _round(self, slot: Slot, gptq: Gptq, held_out: HeldOut | None) -> Rounded:
        scheme, is_kept, aim = self._scheme, slot.matrix != 0, gptq.aim(slot.matrix, held_out)
        if slot in self._in_8_bits:
            grid = grid_of_rows(aim * is_kept)
        else:
            grid = grid_of_groups(aim * is_kept, gptq.importance, scheme.group_size, scheme.block_type)
        return Rounded(grid, gptq.round(aim, grid, is_kept), is_kept)

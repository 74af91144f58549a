"""Rounds the layers of one block, from the inputs that one pass through it shows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import torch

from ovbench.compression.fit.gptq import Gptq
from ovbench.compression.fit.grid import grid_of_groups, grid_of_rows, smoothing_factors
from ovbench.compression.fit.head import fit_head
from ovbench.compression.fit.sensitivity import estimate_sensitivity
from ovbench.compression.fit.tuning import Rounded, tune_block
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Block, Slot, tapped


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

    def wider_types(self, sensitivity: Mapping[Slot, float]) -> dict[Slot, str]: ...


class BlockFitter:
    def __init__(self, model: MetaModel, windows: torch.Tensor, scheme: Fitting, tokens: int) -> None:
        self._scheme, self._tokens, self._length = scheme, tokens, windows.shape[1]
        sensitivity = estimate_sensitivity(model, windows) if scheme.has_bits_to_spare else {}
        self._types = scheme.wider_types(sensitivity)

    @property
    def tunes(self) -> bool:
        return bool(self._scheme.tuning_epochs)

    @property
    def fits_head(self) -> bool:
        return bool(self._scheme.head)

    def fit(self, block: Block, activations: Activations, dense: Activations | None) -> dict[Slot, Encoded]:
        """Advances `activations`. Zeros stay.

        `dense` stands after the block. Later blocks are then fitted to it, so they must see this rounding.
        """
        seen: dict[Slot, list[torch.Tensor]] = {group[0]: [] for group in block.groups}
        watched = self._watched(activations)
        with tapped({slot: inputs.append for slot, inputs in seen.items()}):
            outputs = [activations.run(block, hidden) for hidden in watched]
        if not dense:
            rest = activations.hidden[len(watched) :]
            activations.hidden = outputs + [activations.run(block, hidden) for hidden in rest]
        rounded: dict[Slot, Rounded] = {}
        for group in block.groups:
            gptq = Gptq.of(*self._tokens_of(seen.pop(group[0])), self._scheme.damping)
            # The kernel has no place for an expert's factors.
            matrices = [] if group[0].stack else [slot.matrix for slot in group]
            factors = smoothing_factors(matrices, gptq.importance) if matrices else None
            gptq = gptq if factors is None else gptq.smoothed(factors)
            rounded |= {slot: self._round(slot, gptq, factors) for slot in group}
        if dense:
            if self.tunes and len(activations.hidden) > 1:
                rounded |= tune_block(block, rounded, activations, dense, self._scheme.tuning_epochs)
            for slot, rounding in rounded.items():
                slot.values = rounding.weights
            activations.advance(block)
        return {slot: _encoded(rounding) for slot, rounding in rounded.items()}

    def fit_head(self, head: Slot, activations: Activations) -> Encoded:
        inputs = [activations.head_input(hidden) for hidden in self._watched(activations)]
        return fit_head(head.matrix, *self._tokens_of(inputs), self._scheme.damping)

    def _watched(self, activations: Activations) -> list[torch.Tensor]:
        return activations.hidden[: max(1, self._tokens // math.prod(activations.hidden[0].shape[:-1]))]

    def _tokens_of(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Also which of them begin a window."""
        tokens = torch.cat([x.flatten(0, -2) for x in inputs])
        return tokens, torch.arange(len(tokens), device=tokens.device) % self._length == 0

    def _round(self, slot: Slot, gptq: Gptq, factors: torch.Tensor | None) -> Rounded:
        scheme, matrix = self._scheme, slot.matrix if factors is None else slot.matrix.div_(factors)
        if (element_type := self._types.get(slot, scheme.block_type)) == "i8":
            grid = grid_of_rows(matrix)
        else:
            grid = grid_of_groups(matrix, gptq.importance, scheme.group_size, element_type)
        return Rounded(grid, gptq.round(matrix, grid), matrix == 0 if self.tunes else None, factors)


def _encoded(rounded: Rounded) -> Encoded:
    smooth = None if rounded.factors is None else rounded.factors.cpu().numpy()
    return replace(rounded.grid.encode(rounded.counts), smooth=smooth)

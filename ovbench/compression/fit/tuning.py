"""Lets a rounded block's steps and rounding recover against the float model's output at that depth."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ovbench.compression.fit.grid import Grid, as_stored
from ovbench.compression.train.training import feature_loss
from ovbench.models.activations import Activations
from ovbench.models.slots import Block, Slot

_STEP_RATE = 0.002  # Relative.
_COUNT_RATE = 0.02  # In steps. A weight moves on once it has been pushed half a step.
_HELD_OUT_SHARE = 16  # One window in so many decides whether the tuning is kept.


@dataclass(frozen=True)
class Rounded:
    grid: Grid
    counts: torch.Tensor
    is_pruned: torch.Tensor | None  # For tuning.
    factors: torch.Tensor | None  # Of its inputs.

    @property
    def weights(self) -> torch.Tensor:
        """For inputs without the factors."""
        weights = self.grid.weights(self.counts)
        return weights if self.factors is None else weights.mul_(self.factors)


class _Tunable:
    """The gradient passes straight through the rounding. It is passed on by hand, which halves the memory."""

    def __init__(self, start: Rounded) -> None:
        assert start.is_pruned is not None
        self._start, self._pruned = start, start.grid.grouped(start.is_pruned)
        self.counts, self.log_steps = start.counts.clone(), torch.zeros_like(start.grid.steps)

    def rounded(self) -> Rounded:
        grid = replace(self._start.grid, steps=as_stored(self._start.grid.steps * self.log_steps.exp()))
        return replace(self._start, grid=grid, counts=self.counts.clamp_(grid.lowest, grid.highest).round())

    def take_gradient(self, weights: torch.Tensor) -> None:
        assert weights.grad is not None
        grid = self._start.grid
        gradient = grid.grouped(weights.grad)
        self.log_steps.grad = torch.linalg.vecdot(gradient, grid.grouped(weights))[..., None]
        # Adam heeds only the sign of a constant, so the factors can be left out.
        self.counts.grad = gradient.mul_(grid.steps.sign()).masked_fill_(self._pruned, 0)


def tune_block(
    block: Block, rounded: Mapping[Slot, Rounded], activations: Activations, dense: Activations, epochs: int
) -> Mapping[Slot, Rounded]:
    """`activations` stands before the block, and `dense` after it."""
    count = len(activations.hidden)
    trained = count - max(1, count // _HELD_OUT_SHARE)

    def loss(index: int) -> torch.Tensor:
        return feature_loss(activations.run(block, activations.hidden[index]), dense.hidden[index])

    def held_out_loss(candidate: Mapping[Slot, Rounded]) -> float:
        for slot, rounding in candidate.items():
            slot.values = rounding.weights
        return sum(loss(index).item() for index in range(trained, count))

    tunables = {slot: _Tunable(rounding) for slot, rounding in rounded.items()}
    groups = [
        [tunable.counts for tunable in tunables.values()],
        [tunable.log_steps for tunable in tunables.values()],
    ]
    adam = torch.optim.Adam([{"params": group} for group in groups], betas=(0.8, 0.95), eps=1e-16, fused=True)
    random = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(trained, generator=random) for _ in range(epochs)]).tolist()
    for step, index in enumerate(order):
        for slot, tunable in tunables.items():
            slot.values = tunable.rounded().weights.requires_grad_()
        with torch.enable_grad():
            loss(index).backward()
        for slot, tunable in tunables.items():
            tunable.take_gradient(slot.matrix)
        for group, rate in zip(adam.param_groups, (_COUNT_RATE, _STEP_RATE), strict=True):
            group["lr"] = rate * (1 - step / len(order))
        adam.step()
        adam.zero_grad()
    return min(rounded, {slot: tunable.rounded() for slot, tunable in tunables.items()}, key=held_out_loss)

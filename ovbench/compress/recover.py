"""Fits a pruned block to the dense model at the same depth, so it also mends earlier blocks' errors."""

import math
from collections.abc import Sequence

import torch

from ovbench.compress.hollow import Block, Slot
from ovbench.compress.recipe import Recover
from ovbench.compress.stream import Stream
from ovbench.errors import OvbenchError

_WARM_UP = 0.05


class MaskedAdam:
    """Trains the weights that are not zero. Each matrix learns in proportion to the size of its weights."""

    def __init__(self, slots: Sequence[Slot], learning_rate: float) -> None:
        self.weights = [slot.matrix.requires_grad_() for slot in slots]
        self._pruned = [weight == 0 for weight in self.weights]
        self._rates = [
            learning_rate * weight.abs().sum().item() / max(1, int(weight.count_nonzero()))
            for weight in self.weights
        ]
        self.adam = torch.optim.Adam(
            [{"params": [weight]} for weight in self.weights], betas=(0.9, 0.95), fused=True
        )

    def step(self, loss: torch.Tensor, progress: float) -> None:
        if not math.isfinite(loss.item()):
            raise OvbenchError("Training diverged. Lower the recipe's learning_rate.")
        loss.backward()
        schedule = min((progress + _WARM_UP / 5) / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        for group, rate, weight, pruned in zip(
            self.adam.param_groups, self._rates, self.weights, self._pruned, strict=True
        ):
            assert weight.grad is not None
            weight.grad.masked_fill_(pruned, 0)
            group["lr"] = rate * schedule
        self.adam.step()
        self.adam.zero_grad()

    def release(self) -> None:
        for weight in self.weights:
            weight.requires_grad_(False)


def feature_loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Relative to each token, or a few huge ones would be all that is fitted."""
    return ((output - target).square().sum(-1) / target.square().sum(-1).clamp(min=1e-20)).mean()


def recover_block(block: Block, stream: Stream, targets: Sequence[torch.Tensor], settings: Recover) -> None:
    optimizer, random = MaskedAdam(block.slots, settings.learning_rate), torch.Generator().manual_seed(0)
    order = torch.cat(
        [torch.randperm(len(targets), generator=random) for _ in range(settings.epochs)]
    ).tolist()
    with torch.enable_grad():
        for step, index in enumerate(order):
            optimizer.step(
                feature_loss(stream.run(block, stream.hidden[index]), targets[index]), step / len(order)
            )
    optimizer.release()

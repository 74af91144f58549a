"""Fits a pruned block to the dense model at the same depth, so it also mends earlier blocks' errors."""

from collections.abc import Callable

import torch

from ovbench.compression.recipe.schema import Recover
from ovbench.compression.train.training import PROBE_WINDOWS, feature_loss, logit_loss, training
from ovbench.models.activations import Activations
from ovbench.models.slots import Block

_MOMENTUM = 0.7  # There are few steps, and the usual 0.9 overshoots.
_LOGIT_RATE = 0.25  # Of the learning rate: the logits' gradient is noisier.


def recover_block(block: Block, activations: Activations, dense: Activations, settings: Recover) -> None:
    """`activations` stands before the block, and `dense` after it."""
    _fit(block, activations, dense, feature_loss, settings.epochs, settings.learning_rate)


def recover_logits(last: Block, activations: Activations, dense: Activations, settings: Recover) -> None:
    """The nearest hidden state is not the best prediction, so the last block has one more pass for that."""

    def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return logit_loss(activations.logits(output), dense.logits(target))

    _fit(last, activations, dense, loss, 1, _LOGIT_RATE * settings.learning_rate)


def _fit(
    block: Block,
    activations: Activations,
    dense: Activations,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    epochs: int,
    learning_rate: float,
) -> None:
    def probe() -> None:
        for hidden in activations.hidden[:PROBE_WINDOWS]:
            activations.run(block, hidden)

    random = torch.Generator().manual_seed(0)
    order = torch.cat(
        [torch.randperm(len(activations.hidden), generator=random) for _ in range(epochs)]
    ).tolist()
    with training(block.slots, probe, learning_rate, _MOMENTUM) as optimizer, torch.enable_grad():
        for step, index in enumerate(order):
            output = activations.run(block, activations.hidden[index])
            optimizer.step(loss(output, dense.hidden[index]), step / len(order))

"""Fits a pruned block to the dense model at the same depth, so it also mends earlier blocks' errors."""

from collections.abc import Callable

import torch

from ovbench.compress.hollow import Block
from ovbench.compress.recipe import Recover
from ovbench.compress.stream import Stream
from ovbench.compress.training import feature_loss, logit_loss, training

_PROBE_WINDOWS = 4
_MOMENTUM = 0.7  # There are few steps, and the usual 0.9 overshoots.
_LOGIT_RATE = 0.25  # Of the learning rate: the logits' gradient is noisier.


def recover_block(block: Block, stream: Stream, dense: Stream, settings: Recover) -> None:
    """`stream` stands before the block, and `dense` after it."""
    _fit(block, stream, dense, feature_loss, settings.epochs, settings.learning_rate)


def recover_logits(last: Block, stream: Stream, dense: Stream, settings: Recover) -> None:
    """The nearest hidden state is not the best prediction, so the last block has one more pass for that."""

    def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return logit_loss(stream.logits(output), dense.logits(target))

    _fit(last, stream, dense, loss, 1, _LOGIT_RATE * settings.learning_rate)


def _fit(
    block: Block,
    stream: Stream,
    dense: Stream,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    epochs: int,
    learning_rate: float,
) -> None:
    def probe() -> None:
        for hidden in stream.hidden[:_PROBE_WINDOWS]:
            stream.run(block, hidden)

    random = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(stream.hidden), generator=random) for _ in range(epochs)]).tolist()
    with training(block.slots, probe, learning_rate, _MOMENTUM) as optimizer, torch.enable_grad():
        for step, index in enumerate(order):
            output = stream.run(block, stream.hidden[index])
            optimizer.step(loss(output, dense.hidden[index]), step / len(order))

"""What recovery and distillation share: an optimizer that keeps the zeros, and the losses."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ovbench.models.slots import Slot, sum_over_inputs, tapped
from ovbench.system.errors import OvbenchError

PROBE_WINDOWS = 4  # That show the size of each input.
_WARM_UP = 0.05
_SMALLEST_INPUT_SIZE = 0.3  # Of the median. Weights of inputs that are nearly silent would run away.


class MaskedAdam:
    """Trains the weights that are not zero. Each matrix learns in proportion to the size of its weights."""

    def __init__(self, slots: Sequence[Slot], learning_rate: float, momentum: float) -> None:
        self.weights = [slot.matrix for slot in slots]
        self._pruned = [weight == 0 for weight in self.weights]
        self._rates = [
            learning_rate * weight.abs().sum().item() / max(1, int(weight.count_nonzero()))
            for weight in self.weights
        ]
        self.adam = torch.optim.Adam(
            [{"params": [weight]} for weight in self.weights], betas=(momentum, 0.95), fused=True
        )

    def step(self, loss: torch.Tensor, progress: float) -> None:
        if not math.isfinite(loss.item()):
            raise OvbenchError("Training diverged. Lower the recipe's learning_rate.")
        loss.backward(inputs=self.weights)
        schedule = min((progress + _WARM_UP / 5) / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        for group, rate, weight, pruned in zip(
            self.adam.param_groups, self._rates, self.weights, self._pruned, strict=True
        ):
            assert weight.grad is not None
            weight.grad.masked_fill_(pruned, 0)
            group["lr"] = rate * schedule
        self.adam.step()
        self.adam.zero_grad()


@contextlib.contextmanager
def training(
    slots: Sequence[Slot], probe: Callable[[], object], learning_rate: float, momentum: float
) -> Iterator[MaskedAdam]:
    """Meanwhile each input's size, as `probe` shows it, is moved into its weights.

    Adam moves all weights alike, so those of the few huge inputs would otherwise set the rate for the rest.
    """
    sizes = _input_sizes(slots, probe)
    for slot, size in sizes.items():
        slot.matrix.mul_(size).requires_grad_()
    try:
        with tapped({slot: size.reciprocal().mul for slot, size in sizes.items()}):
            yield MaskedAdam(slots, learning_rate, momentum)
    finally:
        for slot, size in sizes.items():
            slot.matrix.requires_grad_(False).div_(size)


def feature_loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Relative to each token, or a few huge ones would be all that is fitted."""
    return ((output - target).square().sum(-1) / target.square().sum(-1).clamp(min=1e-20)).mean()


def logit_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The KL divergence from the target's prediction, for each token."""
    return _Divergence.apply(logits.flatten(0, -2), target.detach().flatten(0, -2))


class _Divergence(torch.autograd.Function):
    """The gradient is the difference of the predictions. Autograd takes many more copies to find it."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        predicted, expected = logits.log_softmax(-1), target.log_softmax(-1)
        chances = expected.exp()
        divergence = expected.sub_(predicted).mul_(chances).sum() / len(logits)
        context.difference = predicted.exp_().sub_(chances)
        return divergence

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.difference.mul_(gradient / len(context.difference)), None


def _input_sizes(slots: Sequence[Slot], probe: Callable[[], object]) -> dict[Slot, torch.Tensor]:
    energy = sum_over_inputs(slots, lambda x: x.square().sum(0), probe)
    # After a ReLU most inputs may be silent, and the median zero.
    return {
        slot: (total / total.median().clamp(min=1e-4 * total.mean().item() + 1e-30))
        .sqrt()
        .clamp(min=_SMALLEST_INPUT_SIZE)
        for slot, total in energy.items()
    }

"""Estimates what rounding each layer alone would add to the model's loss, a block at a time."""

import contextlib
import functools

import torch
from torch.nn import functional

from ovbench.compression.fit.grid import grid_of_groups
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Slot
from ovbench.system.console import Progress

SENSITIVITY_WINDOWS = 3


def estimate_sensitivity(model: MetaModel, windows: torch.Tensor, group_size: int) -> dict[Slot, float]:
    """The squared errors of each layer's outputs, weighed by their Fisher information."""
    progress = Progress("Finding the layers that need 8 bits", 2 * len(model.blocks))
    activations, inputs = Activations(model, windows[:SENSITIVITY_WINDOWS]), []
    for block in model.blocks:
        inputs.append(list(activations.hidden))
        with model.filled(block.slots):
            activations.advance(block)
        progress.advance()
    random, sensitivity = torch.Generator(model.device).manual_seed(0), dict.fromkeys(model.block_slots, 0.0)
    with model.filled([model.head]):
        gradients = [_gradient_of_a_guess(activations, hidden, random) for hidden in activations.hidden]

    def watch(error: torch.Tensor, slot: Slot, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        def add(gradient: torch.Tensor) -> None:
            sensitivity[slot] += (
                functional.linear(given[0].detach(), error).mul_(gradient).square_().sum().item()
            )

        output.register_hook(add)

    for block in reversed(model.blocks):
        with model.filled(block.slots), contextlib.ExitStack() as hooks:
            for slot in (slot for slot in block.slots if not slot.stack):
                grid = grid_of_groups(slot.matrix, torch.ones_like(slot.matrix[0]), group_size, "u4")
                error = grid.weights(grid.nearest(slot.matrix)).sub_(slot.matrix)
                hooks.enter_context(slot.register_forward_hook(functools.partial(watch, error)))
            for index, hidden in enumerate(inputs.pop()):
                with torch.enable_grad():
                    output = activations.run(block, hidden.requires_grad_())
                (gradients[index],) = torch.autograd.grad(output, hidden, gradients[index])
        progress.advance()
    return sensitivity


def _gradient_of_a_guess(
    activations: Activations, hidden: torch.Tensor, random: torch.Generator
) -> torch.Tensor:
    """Of the loss on tokens that the model itself draws."""
    with torch.enable_grad():
        logits = activations.logits(hidden.requires_grad_())[0]
        drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=random)[:, 0]
        return torch.autograd.grad(functional.cross_entropy(logits, drawn, reduction="sum"), hidden)[0]

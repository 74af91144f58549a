"""Estimates what rounding each layer alone would add to the model's loss, a block at a time."""

import contextlib

import torch
from torch.nn import functional

from ovbench.compression.fit.grid import smoothing_factors
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Slot
from ovbench.system.console import Progress

_TOKENS = 512


def estimate_sensitivity(model: MetaModel, windows: torch.Tensor) -> dict[Slot, float]:
    """The squared errors of each layer's outputs, weighed by their Fisher information.

    A window's first token does not count, as error compensation takes care of it.
    """
    progress = Progress("Finding the layers that need more bits", 2 * len(model.blocks))
    activations, inputs = (
        Activations(model, windows[: max(1, _TOKENS // windows.shape[1])], in_batches=True),
        [],
    )
    for block in model.blocks:
        inputs.append(list(activations.hidden))
        with model.filled(block.slots):
            activations.advance(block)
        progress.advance()
    random, sensitivity = torch.Generator(model.device).manual_seed(0), dict.fromkeys(model.block_slots, 0.0)
    with model.filled([model.head]):
        gradients = [_gradient_of_a_guess(activations, hidden, random) for hidden in activations.hidden]

    def watch(slot: Slot, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        energy = given[0].detach().reshape(-1, windows.shape[1], slot.inputs)[:, 1:].flatten(0, 1).square()
        factors = smoothing_factors([slot.matrix], energy.sum(0))
        # A weight's error is in proportion to the size of its row, and to the factor of its input.
        of_rows, of_tokens = (slot.matrix / factors).square_().mean(1), energy @ factors.square()

        def add(gradient: torch.Tensor) -> None:
            later = gradient.reshape(-1, windows.shape[1], slot.outputs)[:, 1:].flatten(0, 1)
            sensitivity[slot] += (of_tokens @ later.square() @ of_rows).item()

        output.register_hook(add)

    for block in reversed(model.blocks):
        with model.filled(block.slots), contextlib.ExitStack() as hooks:
            for slot in (slot for slot in block.slots if not slot.stack):
                hooks.enter_context(slot.register_forward_hook(watch))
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
        logits = activations.logits(hidden.requires_grad_()).flatten(0, 1)
        drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=random)[:, 0]
        return torch.autograd.grad(functional.cross_entropy(logits, drawn, reduction="sum"), hidden)[0]

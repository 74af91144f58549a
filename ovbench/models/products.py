"""Products of float matrices. On the CPU NumPy makes them, as PyTorch's are a third slower on AMD's."""

from typing import Any

import torch


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """It records no gradient."""
    left, right = left.detach(), right.detach()
    return left @ right if left.is_cuda else torch.from_numpy(left.numpy() @ right.numpy())


def linear(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    output = _Linear.apply(x.reshape(-1, x.shape[-1]), weights).reshape(*x.shape[:-1], len(weights))
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weights)
        return product(x, weights.t())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (x, weights), (for_x, for_weights) = context.saved_tensors, context.needs_input_grad
        gradient = gradient.contiguous()
        return product(gradient, weights) if for_x else None, product(
            gradient.t(), x
        ) if for_weights else None

"""Products of float matrices. On the CPU NumPy makes them, as PyTorch's are a third slower on AMD's."""

from typing import Any

import torch


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """It records no gradient."""
    left, right = left.detach(), right.detach()
    if left.dtype == torch.bfloat16:
        return (left @ right).float()
    return left @ right if left.is_cuda else torch.from_numpy(left.numpy() @ right.numpy())


def linear(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Training takes bfloat16 where the CPU has it, as it mends far larger errors than that rounding."""
    is_rough = (
        torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad) and _is_quicker_in_bf16(x)
    )
    output = _Linear.apply(x.reshape(-1, x.shape[-1]), weights, is_rough).reshape(*x.shape[:-1], len(weights))
    return output if bias is None else output + bias


def _is_quicker_in_bf16(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.cpu._is_avx512_bf16_supported()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weights: torch.Tensor, is_rough: bool) -> torch.Tensor:
        if is_rough:
            x, weights = x.bfloat16(), weights.bfloat16()
        context.save_for_backward(x, weights)
        return product(x, weights.t())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weights), (for_x, for_weights, _) = context.saved_tensors, context.needs_input_grad
        gradient = gradient.to(x.dtype).contiguous()
        of_x = product(gradient, weights) if for_x else None
        return of_x, product(gradient.t(), x) if for_weights else None, None

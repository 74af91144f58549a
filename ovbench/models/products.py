"""Products of float matrices. On the CPU NumPy makes them, as PyTorch's are a third slower on AMD's."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

_Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """It records no gradient."""
    left, right = left.detach(), right.detach()
    return left @ right if left.is_cuda else torch.from_numpy(left.numpy() @ right.numpy())


def rough_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In bfloat16 where the CPU has that. It is for pruning, whose own errors are a hundred times larger."""
    if left.is_cuda or not torch.cpu._is_avx512_bf16_supported():
        return product(left, right)
    return (left.detach().bfloat16() @ right.detach().bfloat16()).to(left.dtype)


_product_of_layers: ContextVar[_Product] = ContextVar("product_of_layers", default=product)


@contextlib.contextmanager
def rough_layers() -> Iterator[None]:
    token = _product_of_layers.set(rough_product)
    try:
        yield
    finally:
        _product_of_layers.reset(token)


def linear(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    output = _Linear.apply(x.reshape(-1, x.shape[-1]), weights).reshape(*x.shape[:-1], len(weights))
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weights)
        context.multiply = _product_of_layers.get()
        return context.multiply(x, weights.t())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (x, weights), (for_x, for_weights) = context.saved_tensors, context.needs_input_grad
        gradient = gradient.contiguous()
        of_x = context.multiply(gradient, weights) if for_x else None
        return of_x, context.multiply(gradient.t(), x) if for_weights else None

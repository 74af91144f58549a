"""Which weights to keep, given how much each matters. Matrices are outputs by inputs."""

import math

import torch
from torch.nn import functional

from ovbench.compression.recipe.schema import Prune

TILE = 16  # Rows of a tile, and inputs of its window.
STEP = 4  # Weights that one step keeps in each row.


def keep_mask(saliency: torch.Tensor, settings: Prune) -> torch.Tensor:
    if settings.n_of_m:
        return keep_n_of_m(saliency, *settings.n_of_m)
    if settings.pattern == "windowed":
        return keep_windowed(saliency, settings.sparsity)
    if settings.method == "wanda":
        return keep_per_row(saliency, settings.sparsity)
    return keep_per_row(saliency.reshape(1, -1), settings.sparsity).reshape(saliency.shape)


def keep_per_row(saliency: torch.Tensor, sparsity: float) -> torch.Tensor:
    kept = saliency.topk(_budget(saliency.shape[1], sparsity), dim=1, sorted=False).indices
    return torch.zeros(saliency.shape, dtype=torch.bool, device=saliency.device).scatter_(1, kept, True)


def keep_n_of_m(saliency: torch.Tensor, n: int, m: int) -> torch.Tensor:
    return keep_per_row(saliency.reshape(-1, m), 1 - n / m).reshape(saliency.shape)


def keep_windowed(saliency: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Every row of a 16 x 16 tile keeps the same multiple of four weights, so packing pads nothing."""
    rows, columns = saliency.shape
    padded = functional.pad(saliency, (0, -columns % TILE, 0, -rows % TILE), value=-1.0)
    tiles = padded.reshape(-1, TILE, padded.shape[1] // TILE, TILE)
    order = _largest_first(tiles)
    by_step = tiles.gather(-1, order).unflatten(-1, (TILE // STEP, STEP))
    gain = by_step.clamp(min=0).sum(dim=(1, 4))
    cost = (by_step >= 0).sum(dim=(1, 4))
    # A tile's steps fall in gain, so the stable order takes them from the first on.
    best_first = gain.flatten().argsort(descending=True, stable=True)
    taken = torch.empty_like(best_first, dtype=torch.bool)
    taken[best_first] = cost.flatten()[best_first].cumsum(0) <= _budget(saliency.numel(), sparsity)
    kept_in_row = STEP * taken.reshape(gain.shape).sum(dim=-1)
    keep_rank = torch.arange(TILE, device=saliency.device) < kept_in_row[:, None, :, None]
    keep = torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, keep_rank.expand_as(order))
    return keep.reshape(padded.shape)[:rows, :columns]


def _largest_first(values: torch.Tensor) -> torch.Tensor:
    if values.is_cuda:
        return values.argsort(dim=-1, descending=True)
    return torch.from_numpy(values.neg().numpy().argsort(axis=-1))  # Four times as fast on short rows.


def _budget(count: int, sparsity: float) -> int:
    return math.floor(count * (1 - sparsity) + 1e-6)

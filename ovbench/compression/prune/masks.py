"""Which weights to keep, given how much each matters. Matrices are outputs by inputs."""

import math

import numpy as np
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
    keys = _ranking_keys(saliency.reshape(-1, m))
    return (keys >= _sorted(keys)[:, -n, None]).reshape(saliency.shape)


def keep_windowed(saliency: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Every row of a 16 x 16 tile keeps the same multiple of four weights, so packing pads nothing."""
    rows, columns = saliency.shape
    padded = functional.pad(saliency, (0, -columns % TILE, 0, -rows % TILE), value=-1.0)
    tiles = padded.reshape(-1, TILE, padded.shape[1] // TILE, TILE)
    keys = _ranking_keys(tiles)
    ranked = _sorted(keys)
    # A tile's cost in weights, and its gain, for each of its steps.
    gain = ranked.view(torch.float32).clamp(min=0).sum(1).flip(-1).unflatten(-1, (-1, STEP)).sum(-1)
    heights, widths = ((size - torch.arange(0, size, TILE)).clamp(max=TILE) for size in (rows, columns))
    cost = (heights[:, None, None] * (widths[:, None] - torch.arange(0, TILE, STEP)).clamp(0, STEP)).to(
        gain.device
    )
    # A tile's steps fall in gain, so the stable order takes them from the first on.
    best_first = gain.flatten().argsort(descending=True, stable=True)
    taken = torch.empty_like(best_first, dtype=torch.bool)
    taken[best_first] = cost.flatten()[best_first].cumsum(0) <= _budget(saliency.numel(), sparsity)
    kept_in_row = STEP * taken.reshape(gain.shape).sum(dim=-1)[:, None, :, None]
    least = ranked.gather(-1, (TILE - kept_in_row).clamp(max=TILE - 1).expand(-1, TILE, -1, -1))
    keep = keys >= least.masked_fill_(kept_in_row == 0, torch.iinfo(torch.int32).max)
    return keep.reshape(padded.shape)[:rows, :columns]


def _ranking_keys(saliency: torch.Tensor) -> torch.Tensor:
    """A float's bits, with its place in the lowest. No two of a row tie, and a sort needs no indices."""
    places = torch.arange(saliency.shape[-1], dtype=torch.int32, device=saliency.device)
    return (saliency.float().view(torch.int32) & -(1 << (len(places) - 1).bit_length())).bitwise_or_(places)


def _sorted(keys: torch.Tensor) -> torch.Tensor:
    """NumPy is several times as fast on short rows."""
    return keys.sort().values if keys.is_cuda else torch.from_numpy(np.sort(keys.numpy()))


def _budget(count: int, sparsity: float) -> int:
    return math.floor(count * (1 - sparsity) + 1e-6)

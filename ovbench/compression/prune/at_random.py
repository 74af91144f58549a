"""Pruning for synthetic weights: the patterns of real ones, without the searching."""

import math

import torch

from ovbench.compression.prune.masks import TILE, keep_mask
from ovbench.compression.recipe.schema import Prune
from ovbench.models.slots import Slot
from ovbench.models.synthetic import seed_of

_SLAB_ROWS = 256


def prune_at_random(slot: Slot, settings: Prune) -> None:
    """Ranks one slab of rows, and gives the others its windows in new orders, which is far quicker."""
    random = torch.Generator().manual_seed(seed_of(slot.name))
    window = math.lcm(TILE, settings.n_of_m[1]) if settings.n_of_m else TILE
    keep = torch.empty(0)
    for slab in slot.matrix.split(_SLAB_ROWS):
        if keep.shape == slab.shape and slot.inputs % window == 0:
            order = torch.randperm(slot.inputs // window, generator=random)
            keep = keep.unflatten(1, (-1, window)).index_select(1, order).flatten(1)
        else:
            keep = keep_mask(torch.rand(slab.shape, generator=random), settings).float()
        slab.mul_(keep.to(slab.device))

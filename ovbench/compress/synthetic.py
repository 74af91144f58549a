"""Pruning and w8a8 for synthetic weights: the same structures as for real ones, without the searching."""

import fnmatch
import math
from collections.abc import Sequence

import numpy as np
import torch

from ovbench.compress.encoded import Encoded, InputQuantizer, round_rows
from ovbench.compress.hollow import Group, HollowModel, Slot
from ovbench.compress.prune.masks import TILE, keep_mask
from ovbench.compress.recipe import Prune, Quantize
from ovbench.errors import InputError
from ovbench.sources.synthetic import seed_of

NOTE = "Synthetic weights: masks are random, and nothing was calibrated on text."
_SLAB_ROWS = 256
_WINDOW_TOKENS = 32


def random_windows(model: HollowModel, limit: int | None) -> torch.Tensor:
    """Enough tokens to learn the size of each layer's input."""
    shape = (1, min(_WINDOW_TOKENS, limit or _WINDOW_TOKENS))
    return torch.randint(model.embedding.outputs, shape, generator=torch.Generator().manual_seed(0))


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


def require_patterns_match(model: HollowModel) -> None:
    names = [slot.name for slot in (*model.block_slots, model.head)]
    for pattern in model.source.float_activations:
        if not any(_matches(name, pattern) for name in names):
            layers = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(f"The card's float_activations: no layer matches '{pattern}'. It has {layers}.")


def quantize_unmeasured(
    extremes: dict[Group, list[np.ndarray]], settings: Quantize, keep_float: Sequence[str]
) -> dict[Slot, Encoded]:
    """SmoothQuant's formula and plain rounding, for all layers but those that the card names."""
    encoded = {}
    for group, windows in extremes.items():
        slots = [slot for slot in group if not any(_matches(slot.name, pattern) for pattern in keep_float)]
        if not slots:
            continue
        seen = np.concatenate(windows)
        largest_weights = np.max([slot.matrix.amax(0).cpu().numpy() for slot in slots], axis=0)
        alpha = settings.smooth_alpha
        smooth = largest_weights.clip(1e-5) ** (1 - alpha) / np.abs(seen).max(axis=0).clip(1e-5) ** alpha
        low, high = float((seen * smooth).min(initial=0)), float((seen * smooth).max(initial=1e-5))
        quantizer = InputQuantizer.covering(smooth.astype(np.float32), low, high)
        for slot in slots:
            rounded = round_rows(slot.matrix, 63 if settings.overflow_fix else 127, 1 / quantizer.smooth)
            encoded[slot] = Encoded(rounded.values, rounded.scale, quantizer)
    return encoded


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")

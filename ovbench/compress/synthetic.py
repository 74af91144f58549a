"""Pruning and quantization for synthetic weights: the structures of real ones, without the searching."""

import fnmatch
import math
from collections.abc import Sequence

import numpy as np
import torch

from ovbench.compress.encoded import Encoded, InputQuantizer, round_rows
from ovbench.compress.hollow import Group, HollowModel, Slot
from ovbench.compress.prune.masks import TILE, keep_mask
from ovbench.compress.quantize import with_scheme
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
        quantizer, smooth = InputQuantizer.covering(low, high), smooth.astype(np.float32)
        for slot in slots:
            rounded = round_rows(slot.matrix, 63 if settings.overflow_fix else 127, 1 / smooth)
            encoded[slot] = Encoded(rounded.values, rounded.scale, smooth=smooth, quantizer=quantizer)
    return with_scheme(encoded, settings)


def round_4bit(groups: Sequence[Group], settings: Quantize) -> dict[Slot, Encoded]:
    """Even steps around zero, in the types that NNCF writes. NF4 reads the same codes as its own levels."""
    encoded = {}
    for group in groups:
        random = np.random.default_rng(seed_of(group[0].name))
        smooth = random.uniform(0.9, 1.1, group[0].inputs).astype(np.float32) if settings.awq else None
        for slot in group:
            shape = (slot.outputs, -1, settings.group_size)
            rounded = round_rows(slot.matrix.reshape(-1, settings.group_size), 7)
            assert rounded.scale is not None
            codes, scale = (
                rounded.values.reshape(shape).view(np.uint8),
                rounded.scale.reshape(slot.outputs, -1, 1),
            )
            zero_point = None
            if settings.scheme == "nf4":
                element_type, codes, scale = "nf4", codes + 7, scale * 7
            elif settings.symmetric:
                element_type = "i4"
            else:
                element_type, codes = "u4", codes + 7
                # Zero points that were all alike would become one number, which real ones never do.
                zero_point = random.choice(np.array([6, 7, 8], np.uint8), scale.shape, p=[0.05, 0.9, 0.05])
            encoded[slot] = Encoded(
                codes & 15, scale.astype(np.float16), zero_point, element_type, smooth=smooth
            )
    return encoded


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")

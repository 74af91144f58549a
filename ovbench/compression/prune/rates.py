"""Shares the zeros among blocks and layers. The whole keeps the recipe's sparsity."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch

from ovbench.compression.recipe.schema import Prune
from ovbench.compression.train.training import feature_loss
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.products import rough_layers
from ovbench.models.slots import Block, Slot

_Part = TypeVar("_Part", Block, Slot)

# Offsets are added to a sparsity of 70%, and shrink towards 0% and 100%.
_TUNED_AT = 0.7
# By the names of Llama and its relatives. Values suffer most, queries least.
_ROLE_OFFSETS = {"q_proj": 0.06, "k_proj": -0.08, "v_proj": -0.22, "up_proj": -0.06}
_OFFSET_PER_LOG_INFLUENCE = -0.05
_LARGEST_BLOCK_OFFSET = 0.12
_INFLUENCE_WINDOWS = 2


def block_settings(model: MetaModel, windows: torch.Tensor | None, settings: Prune) -> dict[Block, Prune]:
    if not settings.by_influence or settings.n_of_m or windows is None or model.source.synthetic:
        return dict.fromkeys(model.blocks, settings)
    logs = {block: math.log(max(value, 1e-9)) for block, value in _influences(model, windows).items()}
    mean, limit = sum(logs.values()) / len(logs), _LARGEST_BLOCK_OFFSET
    offsets = {
        block: max(-limit, min(limit, _OFFSET_PER_LOG_INFLUENCE * (log - mean)))
        for block, log in logs.items()
    }
    return _shifted(settings, offsets)


def layer_settings(block: Block, settings: Prune) -> dict[Slot, Prune]:
    if not settings.by_role or settings.n_of_m:
        return dict.fromkeys(block.slots, settings)
    offsets = {slot: _ROLE_OFFSETS.get(slot.name.rpartition(".")[2], 0.0) for slot in block.slots}
    return _shifted(settings, offsets)


def _influences(model: MetaModel, windows: torch.Tensor) -> dict[Block, float]:
    """How much each dense block changes what it is given."""
    activations, influences = Activations(model, windows[:_INFLUENCE_WINDOWS]), {}
    for block in model.blocks:
        before = torch.cat(activations.hidden)
        with model.filled(block.slots), rough_layers():
            activations.advance(block)
        influences[block] = feature_loss(before, torch.cat(activations.hidden)).item()
    return influences


def _shifted(settings: Prune, offsets: Mapping[_Part, float]) -> dict[_Part, Prune]:
    room = min(settings.sparsity / _TUNED_AT, (1 - settings.sparsity) / (1 - _TUNED_AT))
    mean = sum(offset * part.size for part, offset in offsets.items()) / sum(part.size for part in offsets)
    return {
        part: settings.model_copy(update={"sparsity": settings.sparsity + room * (offset - mean)})
        for part, offset in offsets.items()
    }

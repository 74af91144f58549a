"""Shares a block's zeros among its layers."""

from ovbench.compress.hollow import Block, Slot
from ovbench.compress.recipe import Prune

# Added to a sparsity of 70%, by the names of Llama and its relatives. Values suffer most, queries least.
_OFFSETS = {"q_proj": 0.06, "k_proj": -0.08, "v_proj": -0.22, "up_proj": -0.06}
_TUNED_AT = 0.7


def layer_settings(block: Block, settings: Prune) -> dict[Slot, Prune]:
    """The block as a whole keeps the recipe's sparsity."""
    if settings.rates == "uniform" or settings.n_of_m:
        return dict.fromkeys(block.slots, settings)
    room = min(settings.sparsity / _TUNED_AT, (1 - settings.sparsity) / (1 - _TUNED_AT))
    offsets = {slot: room * _OFFSETS.get(slot.name.rpartition(".")[2], 0) for slot in block.slots}
    mean = sum(offset * slot.size for slot, offset in offsets.items()) / sum(slot.size for slot in offsets)
    return {
        slot: settings.model_copy(update={"sparsity": settings.sparsity + offset - mean})
        for slot, offset in offsets.items()
    }

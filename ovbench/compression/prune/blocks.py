"""Prunes the linear layers of one block, by the recipe's method."""

import math
from collections.abc import Callable

import torch

from ovbench.compression.prune import admm, sparsegpt
from ovbench.compression.prune.masks import keep_mask
from ovbench.compression.prune.rates import layer_settings
from ovbench.compression.recipe.schema import Prune
from ovbench.models.activations import Activations
from ovbench.models.meta_model import MetaModel
from ovbench.models.products import product, rough_product
from ovbench.models.slots import Block, Group, sum_over_inputs
from ovbench.system.errors import Cause, InputError

# Other tools round the count of zeros down, so their "70%" is a little less.
ALREADY_SPARSE_SLACK = 0.005
# Statistics of the inputs have settled after this many tokens for each input of the widest layer.
_TOKENS_PER_INPUT = 6
_FEWEST_TOKENS = 8192


def prune_block(block: Block, activations: Activations | None, settings: Prune) -> None:
    of_layers = layer_settings(block, settings)
    if settings.method == "magnitude":
        for slot in block.slots:
            slot.values = _by_magnitude(slot.matrix, of_layers[slot])
        return
    assert activations is not None
    if settings.method == "wanda":
        for group, energy in _sum_over_inputs(block, activations, lambda x: x.square().sum(0)).items():
            for slot in group:
                slot.matrix.masked_fill_(~keep_mask(slot.matrix.abs() * energy.sqrt(), of_layers[slot]), 0)
        return
    tokens = sum(math.prod(hidden.shape[:-1]) for hidden in activations.hidden)
    multiply = rough_product if settings.method == "admm" else product  # SparseGPT damps too little for it.
    hessians = _sum_over_inputs(block, activations, lambda x: multiply(x.t(), x))
    for group in block.groups:
        if settings.method == "admm":
            solver = admm.solver_for(hessians.pop(group), settings.damping, tokens)
            for slot in group:
                slot.values = admm.prune_matrix(slot.matrix, solver, of_layers[slot])
        else:
            factor = sparsegpt.inverse_factor(hessians.pop(group), settings.damping)
            for slot in group:
                slot.values = sparsegpt.prune_matrix(slot.matrix, factor, of_layers[slot])


def is_already_sparse(model: MetaModel, settings: Prune) -> bool:
    allowed = (1 - settings.sparsity + ALREADY_SPARSE_SLACK) * sum(slot.size for slot in model.block_slots)
    for slot in model.block_slots:
        with model.filled([slot]):
            allowed -= int(slot.matrix.count_nonzero())
        if allowed < 0:
            return False
    return True


def require_pattern_fits(model: MetaModel, settings: Prune) -> None:
    for slot in model.block_slots:
        if settings.n_of_m and slot.inputs % settings.n_of_m[1]:
            raise InputError(
                f"The pattern {settings.pattern} does not divide the {slot.inputs} inputs of {slot.name}. "
                "Choose another, such as --set prune.pattern=windowed.",
                Cause.BAD_SHAPE,
            )


def _sum_over_inputs(
    block: Block, activations: Activations, statistic: Callable[[torch.Tensor], torch.Tensor]
) -> dict[Group, torch.Tensor]:
    def run() -> None:
        tokens = max(_FEWEST_TOKENS, _TOKENS_PER_INPUT * max(slot.inputs for slot in block.slots))
        for hidden in activations.hidden[: math.ceil(tokens / math.prod(activations.hidden[0].shape[:-1]))]:
            activations.run(block, hidden)

    sums = sum_over_inputs([group[0] for group in block.groups], statistic, run)
    return {group: sums[group[0]] for group in block.groups}


def _by_magnitude(matrix: torch.Tensor, settings: Prune) -> torch.Tensor:
    if settings.pattern != "unstructured":  # NNCF knows no other pattern.
        return matrix.masked_fill_(~keep_mask(matrix.abs(), settings), 0)
    import nncf

    layer = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix)
    pruned = nncf.prune(
        layer,
        nncf.PruneMode.UNSTRUCTURED_MAGNITUDE_LOCAL,
        ratio=settings.sparsity,
        examples_inputs=matrix[:1],
    )
    (mask,) = pruned.buffers()  # nncf.strip would apply it too, but imports torchao.
    return matrix.masked_fill_(~mask.bool(), 0)

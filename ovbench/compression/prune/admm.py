"""ADMM pruning (Boža, arXiv 2401.02938): the sparse matrix whose outputs are nearest to the dense one's.

All kept weights make up for each removed one, and the mask tightens gradually while they do.
"""

from dataclasses import dataclass

import torch

from ovbench.compression.prune.masks import keep_mask, keep_per_row
from ovbench.compression.recipe.schema import Prune
from ovbench.system.errors import OvbenchError

_ITERATIONS = 12
_MASK_ITERATIONS = 6  # The mask is fixed after these.


@dataclass(frozen=True)
class Solver:
    """What the layers that read one tensor share."""

    input_norms: torch.Tensor
    inverse: torch.Tensor  # Of the Hessian of inputs scaled to unit norm, damped, plus ADMM's penalty of 1.


def solver_for(hessian: torch.Tensor, damping: float) -> Solver:
    """It overwrites `hessian`."""
    norms = hessian.diagonal().sqrt()
    norms.clamp_(min=1e-6 * max(norms.mean().item(), 1e-6))  # An input may be zero throughout.
    hessian.div_(norms).div_(norms[:, None]).diagonal().add_(damping + 1)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        raise OvbenchError("Pruning met activations that are not finite. Check the checkpoint's weights.")
    return Solver(norms, torch.cholesky_inverse(factor, out=hessian))


def prune_matrix(matrix: torch.Tensor, solver: Solver, settings: Prune) -> torch.Tensor:
    was_removed = removed = matrix == 0
    dense = matrix * solver.input_norms
    estimate = dense.clone()  # The unconstrained solution plus the dual variable.
    for iteration in range(1, _ITERATIONS + 1):
        if iteration <= _MASK_ITERATIONS:
            share = 1 - (1 - iteration / _MASK_ITERATIONS) ** 3
            saliency = estimate.square().masked_fill_(was_removed, 0)
            removed = was_removed | ~_keep_on_the_way(saliency, settings, share)
        dual = estimate * removed
        pull = estimate.sub_(dual, alpha=2).sub_(dense)
        estimate = dual.add_(dense).addmm_(pull, solver.inverse)
    return estimate.div_(solver.input_norms).masked_fill_(removed, 0)


def _keep_on_the_way(saliency: torch.Tensor, settings: Prune, share: float) -> torch.Tensor:
    """A mask that removes this share of what the recipe asks for."""
    sparsity = share * settings.sparsity
    if settings.n_of_m and share < 1:
        return keep_per_row(saliency.masked_fill_(keep_mask(saliency, settings), torch.inf), sparsity)
    return keep_mask(saliency, settings.model_copy(update={"sparsity": sparsity}))

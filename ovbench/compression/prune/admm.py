"""ADMM pruning (Boža, arXiv 2401.02938): the sparse matrix whose outputs are nearest to the dense one's.

All kept weights make up for each removed one, and the mask tightens gradually while they do.
"""

import functools
from dataclasses import dataclass

import torch

from ovbench.compression.prune.masks import keep_mask, keep_per_row
from ovbench.compression.recipe.schema import Prune
from ovbench.models.products import product, rough_product
from ovbench.system.errors import OvbenchError

_ITERATIONS = 12
_MASK_ITERATIONS = 6  # The mask is fixed after these.
_TOKENS_A_DIRECTION = 16  # With fewer, a direction is mostly chance.
_INPUTS_A_DIRECTION = 4  # Up to here, the whole inverse is about as quick.
_CACHED_WEIGHTS = 1 << 17


@dataclass(frozen=True)
class Solver:
    """What the layers that read one tensor share: the inverse of their Hessian, plus ADMM's penalty of 1.

    That is of inputs which are scaled to unit norm, and damped.
    """

    input_norms: torch.Tensor
    diagonal: torch.Tensor  # The inverse is this, plus the product of the factors.
    factors: tuple[torch.Tensor, ...]


def solver_for(hessian: torch.Tensor, damping: float, tokens: int) -> Solver:
    """It overwrites `hessian`. Where that is of few tokens for its width, only its main directions count."""
    norms = hessian.diagonal().sqrt()
    if not norms.isfinite().all():
        raise OvbenchError("Pruning met activations that are not finite. Check the checkpoint's weights.")
    norms.clamp_(min=1e-6 * max(norms.mean().item(), 1e-6))  # An input may be zero throughout.
    hessian.div_(norms).div_(norms[:, None])
    if len(hessian) <= _INPUTS_A_DIRECTION * (rank := max(1, tokens // _TOKENS_A_DIRECTION)):
        hessian.diagonal().add_(damping + 1)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian), out=hessian)
        return Solver(norms, torch.zeros_like(norms), (inverse,))
    directions = _main_directions(hessian, rank)
    alone = (hessian.diagonal() - directions.square().sum(0)).clamp_(min=0) + damping + 1
    scaled = directions / alone
    core = product(scaled, directions.t())
    core.diagonal().add_(1)
    return Solver(norms, 1 / alone, (scaled.t(), -torch.linalg.solve(core, scaled)))  # Woodbury's identity.


def _main_directions(hessian: torch.Tensor, rank: int) -> torch.Tensor:
    """Nystrom's approximation D'D, on a subspace that a step of the power method finds."""
    random = torch.Generator(hessian.device).manual_seed(0)
    start = torch.randn(len(hessian), rank, generator=random, device=hessian.device, dtype=hessian.dtype)
    basis = torch.linalg.qr(product(hessian, start)).Q
    image = product(hessian, basis)
    sizes, axes = torch.linalg.eigh(product(basis.t(), image).double())
    return product(image, (axes / sizes.clamp(min=1e-2).sqrt()).to(image.dtype)).t()


def prune_matrix(matrix: torch.Tensor, solver: Solver, settings: Prune) -> torch.Tensor:
    was_removed = removed = matrix == 0
    dense = matrix * solver.input_norms
    estimate, pull = dense.clone(), torch.empty_like(dense)  # The first is the solution plus the dual.
    rows = len(matrix) if matrix.is_cuda else max(1, _CACHED_WEIGHTS // matrix.shape[1])
    for iteration in range(1, _ITERATIONS + 1):
        if iteration <= _MASK_ITERATIONS:
            share = 1 - (1 - iteration / _MASK_ITERATIONS) ** 3
            saliency = torch.square(estimate, out=pull).mul_(~was_removed)
            removed = was_removed | ~_keep_on_the_way(saliency, settings, share)
        slabs = zip(*(part.split(rows) for part in (estimate, pull, dense, removed)), strict=True)
        for estimated, pulled, exact, is_removed in slabs:
            dual = estimated * is_removed
            torch.sub(estimated, dual, alpha=2, out=pulled).sub_(exact)
            torch.add(dual, exact, out=estimated).addcmul_(pulled, solver.diagonal)
        estimate += functools.reduce(rough_product, solver.factors, pull)
    return estimate.div_(solver.input_norms).masked_fill_(removed, 0)


def _keep_on_the_way(saliency: torch.Tensor, settings: Prune, share: float) -> torch.Tensor:
    """A mask that removes this share of what the recipe asks for."""
    sparsity = share * settings.sparsity
    if settings.n_of_m and share < 1:
        return keep_per_row(saliency.masked_fill_(keep_mask(saliency, settings), torch.inf), sparsity)
    return keep_mask(saliency, settings.model_copy(update={"sparsity": sparsity}))

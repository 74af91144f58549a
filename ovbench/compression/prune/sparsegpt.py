"""SparseGPT (Frantar and Alistarh, 2023): remove weights, and correct the later ones for it."""

import math

import torch

from ovbench.compression.prune.masks import keep_mask
from ovbench.compression.recipe.schema import Prune
from ovbench.system.errors import OvbenchError

_CHUNK = 128  # Inputs whose mask is chosen together.


def inverse_factor(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """The upper triangular U with U'U = inverse(H + damping). It overwrites `hessian`."""
    diagonal = hessian.diagonal()
    diagonal += damping * diagonal.mean().clamp(min=1e-12)
    # Factoring H in reverse order gives H = R R' with R upper triangular, and U is R's inverse.
    factor, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
    if failed:
        raise OvbenchError(
            "SparseGPT met inputs that it cannot invert. Raise prune.damping or calibration.samples."
        )
    identity = hessian.zero_().fill_diagonal_(1.0)
    return torch.linalg.solve_triangular(factor.flip(0, 1), identity, upper=True).contiguous()


def prune_matrix(matrix: torch.Tensor, factor: torch.Tensor, settings: Prune) -> torch.Tensor:
    columns = matrix.t().contiguous()
    was_kept = columns != 0
    chunk = math.lcm(_CHUNK, settings.n_of_m[1]) if settings.n_of_m else _CHUNK
    sparsities = _chunk_sparsities(matrix, factor, settings, chunk)
    for start, sparsity in zip(range(0, len(columns), chunk), sparsities, strict=True):
        span = slice(start, start + chunk)
        weights, local = columns[span], factor[span, span]
        saliency = (weights / local.diagonal()[:, None]).square() * was_kept[span]
        keep = keep_mask(saliency.t(), settings.model_copy(update={"sparsity": sparsity}))
        removed = ~(keep.t() & was_kept[span])
        errors = removed / local.diagonal()[:, None]
        for index, error in enumerate(errors):
            error *= weights[index]
            weights[index + 1 :].addr_(local[index, index + 1 :], error, alpha=-1)
        weights.masked_fill_(removed, 0)
        columns[span.stop :].addmm_(factor[span, span.stop :].t(), errors, alpha=-1)
    return columns.t().contiguous()


def _chunk_sparsities(matrix: torch.Tensor, factor: torch.Tensor, settings: Prune, chunk: int) -> list[float]:
    """A trial mask over the whole layer lets the inputs that matter most keep more steps."""
    if settings.pattern != "windowed":
        return [settings.sparsity] * math.ceil(matrix.shape[1] / chunk)
    trial = keep_mask((matrix / factor.diagonal()).square_(), settings)
    return [1 - int(part.count_nonzero()) / part.numel() for part in trial.split(chunk, dim=1)]

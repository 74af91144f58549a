"""Rounding with error compensation (GPTQ), towards the float model's outputs (Qronos, arXiv 2505.11695)."""

from dataclasses import dataclass

import torch

from ovbench.compression.fit.grid import Grid
from ovbench.system.errors import OvbenchError

_CHUNK = 128  # Inputs whose errors are passed on together.


@dataclass(frozen=True)
class HeldOut:
    """A layer's inputs, as given and as in the float model, for tokens that its statistics leave out."""

    given: torch.Tensor
    in_floats: torch.Tensor

    def share_that_helps(self, matrix: torch.Tensor, shift: torch.Tensor) -> float:
        """With few tokens for each input, much of a shift fits only their noise."""
        # Each token counts alike, though a few are a thousand times the others.
        sizes = self.in_floats.norm(dim=1, keepdim=True).clamp(min=1e-20)
        needed, made = (self.in_floats - self.given) / sizes @ matrix.t(), self.given / sizes @ shift.t()
        return ((needed * made).sum() / made.square().sum().clamp(min=1e-30)).clamp(0, 1).item()


@dataclass(frozen=True)
class Gptq:
    """What the layers that read one tensor share."""

    order: torch.Tensor  # Of the inputs, the most important first.
    factor: torch.Tensor  # In that order, the upper triangular U with U'U = inverse(Hessian).
    drift: torch.Tensor  # From the float model's input to the one that the rounded layers give.

    @classmethod
    def of(cls, hessian: torch.Tensor, drift: torch.Tensor, damping: float) -> "Gptq":
        """With x as given and f as in the float model, they are x'x and (f - x)'x."""
        order = hessian.diagonal().argsort(descending=True, stable=True)
        backwards = order.flip(0)
        # Each input is damped by its own size, as a few are a thousand times the others.
        norms = hessian.diagonal()[backwards].sqrt()
        norms.clamp_(min=1e-2 * norms.median().item() + 1e-6 * norms.mean().item() + 1e-12)
        scaled = hessian[backwards[:, None], backwards].div_(norms).div_(norms[:, None])
        scaled.diagonal().fill_(1 + damping)
        # Factoring in reverse order gives H = R R' with R upper triangular, and U is R's inverse.
        lower, failed = torch.linalg.cholesky_ex(scaled)
        if failed:
            raise OvbenchError("Rounding met inputs that it cannot invert. Raise quantize.damping.")
        identity = scaled.zero_().fill_diagonal_(1.0)
        factor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True).div_(norms.flip(0))
        return cls(order, factor.contiguous(), drift)

    @property
    def importance(self) -> torch.Tensor:
        """What an error in each input's weight costs, once the later ones have made up for it."""
        return self.factor.diagonal().pow(-2)[self.order.argsort()]

    def aim(self, matrix: torch.Tensor, held_out: HeldOut | None = None) -> torch.Tensor:
        """The float matrix that comes nearest to the float model's outputs, on the inputs as they now are."""
        shift = (matrix @ self.drift)[:, self.order] @ self.factor.t() @ self.factor
        shift = shift[:, self.order.argsort()]
        return matrix.add(shift, alpha=held_out.share_that_helps(matrix, shift) if held_out else 1)

    def round(self, matrix: torch.Tensor, grid: Grid, is_kept: torch.Tensor) -> torch.Tensor:
        """Counts of steps, by groups. The groups stay in place, whatever the order of their inputs."""
        columns, kept = matrix.t()[self.order], is_kept.t()[self.order]
        group_of = self.order // (len(columns) // grid.steps.shape[1])
        by_group = [part[..., 0].t().contiguous() for part in (grid.steps, grid.lowest, grid.highest)]
        for start in range(0, len(columns), _CHUNK):
            span = slice(start, start + _CHUNK)
            weights, local = columns[span], self.factor[span, span]
            steps, lowest, highest = (part[group_of[span]] for part in by_group)
            lowest, highest, errors = lowest * kept[span], highest * kept[span], torch.empty_like(weights)
            for index, (column, step, error) in enumerate(zip(weights, steps, errors, strict=True)):
                column.addmv_(errors[:index].t(), local[:index, index], alpha=-1)
                counts = (column / step).round_().clamp_(lowest[index], highest[index])
                torch.addcmul(column, counts, step, value=-1, out=error).div_(local[index, index])
                column.copy_(counts)
            columns[span.stop :].addmm_(self.factor[span, span.stop :].t(), errors, alpha=-1)
        return grid.grouped(columns[self.order.argsort()].t().contiguous())

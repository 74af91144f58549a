"""The levels that a matrix is rounded to. Matrices are outputs by inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ovbench.compression.schemes.encoded import Encoded

_CLIPPINGS = (1.02, 0.99, 0.96, 0.93, 0.9, 0.87, 0.83, 0.76)  # Of a group's extremes, for 4 bits.
_HIGHEST_CODES = {"i4": 15, "u4": 15, "u8": 31, "i8": 254}  # IR has no type for 5 bits.
_CACHED_WEIGHTS = 1 << 19
_SAMPLED_ROWS = 512
_SMALLEST_STEP = 2.0**-24  # Of f16.


@dataclass(frozen=True)
class Grid:
    """A weight is a whole number of steps, from `lowest` to `highest`. Zero is always among them."""

    steps: torch.Tensor  # This and the next are outputs by groups by 1. A step may be negative.
    lowest: torch.Tensor
    element_type: str

    @property
    def highest(self) -> torch.Tensor:
        return self.lowest + _HIGHEST_CODES[self.element_type]

    def grouped(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.unflatten(1, (self.steps.shape[1], -1))

    def nearest(self, matrix: torch.Tensor) -> torch.Tensor:
        """In steps, by groups."""
        return (self.grouped(matrix) / self.steps).round_().clamp_(self.lowest, self.highest)

    def weights(self, counts: torch.Tensor) -> torch.Tensor:
        return (counts * self.steps).flatten(1)

    def encode(self, counts: torch.Tensor) -> Encoded:
        steps = self.steps.cpu().numpy()
        if self.element_type == "i8":
            return Encoded(counts.flatten(1).to(torch.int8).cpu().numpy(), steps[:, 0])
        zero_point = (-self.lowest).to(torch.uint8).cpu().numpy() if self.element_type != "i4" else None
        codes = counts.to(torch.int8).cpu().numpy().view(np.uint8) + (0 if zero_point is None else zero_point)
        return Encoded(
            codes & _HIGHEST_CODES[self.element_type], steps.astype(np.float16), zero_point, self.element_type
        )


def as_stored(steps: torch.Tensor) -> torch.Tensor:
    return steps.abs().clamp(_SMALLEST_STEP, 65504).half().float().copysign(steps)


def holding(steps: torch.Tensor, zero_points: torch.Tensor, element_type: str) -> torch.Tensor:
    """The nearest f16 steps whose lowest bits are their zero points, where ovbench's kernel finds them."""
    codes, ends = _HIGHEST_CODES[element_type] + 1, zero_points.short()
    bits = steps.clamp(max=60000).half().view(torch.int16).sub_(ends).add_(codes // 2)
    return bits.clamp_(min=codes).bitwise_and_(-codes).add_(ends).view(torch.half).float()


def smoothing_factors(matrices: Sequence[torch.Tensor], importance: torch.Tensor) -> torch.Tensor:
    """For the inputs that these matrices share. Each column of weights is divided by its own.

    The largest inputs often have tiny weights, which a group's levels would round away. The powers give the
    least error where a group's range grows like the 6-norm of its columns' sizes, as it does for 64.
    """

    def relative(values: torch.Tensor, least: float) -> torch.Tensor:
        return (values / values.median().clamp(min=1e-3 * values.mean().item() + 1e-30)).clamp(min=least)

    sizes = [relative(_mean_square_of_kept(matrix), 2.5e-3) for matrix in matrices]
    return torch.stack(sizes).mean(0) ** (3 / 8) / relative(importance, 1e-2) ** (1 / 8)


def _mean_square_of_kept(matrix: torch.Tensor) -> torch.Tensor:
    rows = matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)]
    return rows.square().sum(0) / rows.count_nonzero(0).clamp(min=1)


def grid_of_rows(matrix: torch.Tensor) -> Grid:
    steps = as_stored(matrix.abs().amax(dim=1)[:, None, None] / 126.9)
    return Grid(steps, torch.full_like(steps, -127), "i8")


def grid_of_groups(matrix: torch.Tensor, importance: torch.Tensor, size: int, element_type: str) -> Grid:
    """Each group takes the clipping with the least error. `importance` weighs that for each input."""
    rows = max(1, _CACHED_WEIGHTS // matrix.shape[1])
    parts = [_search(slab, importance, size, element_type) for slab in matrix.split(rows)]
    steps, lowest = map(torch.cat, zip(*parts, strict=True))
    return Grid(steps, lowest, element_type)


def _search(
    slab: torch.Tensor, importance: torch.Tensor, size: int, element_type: str
) -> tuple[torch.Tensor, torch.Tensor]:
    groups, weighing = slab.unflatten(1, (-1, size)), importance.unflatten(0, (-1, size))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    best_steps, best_lowest, least = low, low, torch.full_like(low, torch.inf)
    top = _HIGHEST_CODES[element_type]
    for clipping in _CLIPPINGS:
        if element_type == "i4":  # The side with eight levels goes to the largest weight.
            steps = as_stored(torch.where(-low > high, low, high) * (clipping / -7.75))
            lowest = torch.full_like(steps, -8)
        else:
            steps = as_stored((high - low) * ((1 - (1 - clipping) * 15 / top) / top))
            lowest = ((low + high) / (2 * steps) - top / 2).round_().clamp_(-top, 0)
            steps = holding(steps, -lowest, element_type)
        exact = (groups / steps).sub_(lowest)  # Bounds that are numbers clamp several times faster.
        error = exact.round().clamp_(0, top).sub_(exact).square_().mul_(weighing).sum(-1, keepdim=True)
        error *= steps.square()
        is_better = ~(error >= least)
        best_steps, best_lowest = steps.where(is_better, best_steps), lowest.where(is_better, best_lowest)
        least = error.where(is_better, least)
    return best_steps, best_lowest

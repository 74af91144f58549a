"""A matrix in the form in which a variant stores it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

ACTIVATION_LEVELS = 256
SMALLEST_EXTENT = 1e-10
_CACHED_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds to 256 levels from `low` to `high`: the input itself, or each token over its largest value."""

    low: float
    high: float
    per_token: bool = False

    @classmethod
    def covering(cls, low: float, high: float) -> "InputQuantizer":
        """Puts zero on a level."""
        step = (high - low) / (ACTIVATION_LEVELS - 1)
        zero = round(-low / step)
        return cls(-zero * step, (ACTIVATION_LEVELS - 1 - zero) * step)


PER_TOKEN = InputQuantizer(-1, 128 / 127, per_token=True)


@dataclass(frozen=True)
class Encoded:
    """The weights are `(values - zero_point) * scale`: outputs by inputs, or by groups and their inputs.

    The input is put in `order`, multiplied by `smooth` and quantized, as far as these are given.
    """

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    element_type: str | None = None  # Of values and zero points that are codes of a type that NumPy lacks.
    order: np.ndarray | None = None
    smooth: np.ndarray | None = None
    quantizer: InputQuantizer | None = None

    def rows(self, span: slice) -> "Encoded":
        parts = {name: getattr(self, name) for name in ("values", "scale", "zero_point")}
        return replace(self, **{name: part[span] for name, part in parts.items() if part is not None})


def round_rows(matrix: "torch.Tensor", largest: int = 127, factors: np.ndarray | None = None) -> Encoded:
    """Symmetric integers with a scale for each row, after each column is multiplied by its factor."""
    import torch

    values, scale = torch.empty(matrix.shape, dtype=torch.int8), torch.empty(len(matrix), 1)
    columns = torch.tensor(1.0 if factors is None else factors, dtype=torch.float32, device=matrix.device)
    rows = max(1, _CACHED_WEIGHTS // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        slab = matrix[start : start + rows] * columns
        extent = slab.abs().amax(dim=1, keepdim=True)
        step = torch.where(extent > 0, extent / largest, 1)
        scale[start : start + rows], values[start : start + rows] = step, slab.div_(step).round_()
    return Encoded(values.numpy(), scale.numpy())

"""A matrix in the form in which a variant stores it."""

from dataclasses import dataclass

import numpy as np
import torch

ACTIVATION_LEVELS = 256
_CACHED_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class InputQuantizer:
    """Multiply each channel by `smooth`, then round to 256 levels from `low` to `high`."""

    smooth: np.ndarray
    low: float
    high: float

    @classmethod
    def covering(cls, smooth: np.ndarray, low: float, high: float) -> "InputQuantizer":
        """Puts zero on a level, but not on the middle one: there OpenVINO switches to signed kernels."""
        step = (high - low) / (ACTIVATION_LEVELS - 1)
        zero = round(-low / step)
        if zero == ACTIVATION_LEVELS // 2:
            zero, step = zero - 1, -low / (zero - 1)
        return cls(smooth, -zero * step, (ACTIVATION_LEVELS - 1 - zero) * step)


@dataclass(frozen=True)
class Encoded:
    """Outputs by inputs. With a scale for each row, the weights are `values * scale`."""

    values: np.ndarray
    scale: np.ndarray | None = None
    quantizer: InputQuantizer | None = None


def round_rows(matrix: torch.Tensor, largest: int = 127, factors: np.ndarray | None = None) -> Encoded:
    """Symmetric integers with a scale for each row, after each column is multiplied by its factor."""
    values, scale = torch.empty(matrix.shape, dtype=torch.int8), torch.empty(len(matrix), 1)
    columns = torch.tensor(1.0 if factors is None else factors, dtype=torch.float32, device=matrix.device)
    rows = max(1, _CACHED_WEIGHTS // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        slab = matrix[start : start + rows] * columns
        extent = slab.abs().amax(dim=1, keepdim=True)
        step = torch.where(extent > 0, extent / largest, 1)
        scale[start : start + rows], values[start : start + rows] = step, slab.div_(step).round_()
    return Encoded(values.numpy(), scale.numpy())

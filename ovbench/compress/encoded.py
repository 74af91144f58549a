"""A matrix in the form in which a variant stores it."""

from dataclasses import dataclass

import numpy as np

ACTIVATION_LEVELS = 256


@dataclass(frozen=True)
class InputQuantizer:
    """Multiply each channel by `smooth`, then round to 256 levels from `low` to `high`."""

    smooth: np.ndarray
    low: float
    high: float


@dataclass(frozen=True)
class Encoded:
    """Outputs by inputs. With a scale for each row, the weights are `values * scale`."""

    values: np.ndarray
    scale: np.ndarray | None = None
    quantizer: InputQuantizer | None = None


def round_rows(matrix: np.ndarray, largest: int = 127) -> Encoded:
    """Symmetric integers with a scale for each row. Zeros stay zeros."""
    extent = np.maximum(matrix.max(axis=1, keepdims=True), -matrix.min(axis=1, keepdims=True))
    scale = np.where(extent > 0, extent / largest, 1).astype(np.float32)
    scaled = matrix / scale
    return Encoded(np.rint(scaled, out=scaled).astype(np.int8), scale)

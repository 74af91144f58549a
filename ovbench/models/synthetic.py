"""Seeded weights of any shape, made when they are read: right for timing, meaningless for quality."""

import hashlib
import math

import numpy as np
import torch

_SMALL_SPREAD = 0.02  # Of norms around one, and of biases around zero.
# Attention makes random tokens ever more alike, and they would all go to the same experts.
_TOKEN_SPREAD = 8.0


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


class SyntheticWeights:
    """Stands in for a Checkpoint. Each tensor follows from its name and shape alone."""

    def __init__(self, is_mixture: bool = False) -> None:
        self._is_mixture = is_mixture
        self._shapes: dict[str, tuple[int, ...]] = {}

    def has(self, name: str) -> bool:
        return False

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        self._shapes[name] = shape

    def require_matrix(self, layer: str, outputs: int, inputs: int, transposed: bool) -> None:
        self.require(f"{layer}.weight", (outputs, inputs))

    def require_no_bias(self, layer: str) -> None:
        """There is none."""

    def read_matrix(self, layer: str, transposed: bool) -> torch.Tensor:
        return self.read(f"{layer}.weight")

    def read_rows(self, layer: str, rows: torch.Tensor) -> torch.Tensor:
        return self.read_matrix(layer, False)[rows]

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        count = math.prod(shape)
        # Raw bits are several times faster to draw than normal floats, which counts at 7 billion.
        bits = np.random.SFC64(seed_of(name)).random_raw(-(-count // 4)).view(np.int16)
        values = torch.from_numpy(bits[:count]).reshape(shape).float()
        return values.mul_(spread_of(name, shape, self._is_mixture) * math.sqrt(3) / 2**15).add_(
            centre_of(name, shape)
        )


def spread_of(name: str, shape: tuple[int, ...], is_mixture: bool) -> float:
    """A matrix keeps its input's magnitude, so activations stay finite and normal at any depth."""
    if is_mixture and "embed_tokens" in name:
        return _TOKEN_SPREAD
    return shape[-1] ** -0.5 if len(shape) > 1 else _SMALL_SPREAD


def centre_of(name: str, shape: tuple[int, ...]) -> float:
    return 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0

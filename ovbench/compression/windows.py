"""The windows of tokens that a build calibrates on."""

import numpy as np
import torch

from ovbench.compression.recipe.schema import Calibration
from ovbench.models.meta_model import MetaModel
from ovbench.system.errors import InputError

_WINDOW_TOKENS = 32


def sample_windows(tokens: np.ndarray, calibration: Calibration, text_name: str) -> torch.Tensor:
    """Windows that do not overlap, drawn from the whole text."""
    available = len(tokens) // calibration.length
    if available < calibration.samples:
        smaller = (
            f"calibration.samples={available}"
            if available
            else "calibration.length and calibration.samples lower"
        )
        raise InputError(
            f"Too little calibration text: {text_name} has {len(tokens):,} tokens, and the recipe takes "
            f"{calibration.samples} x {calibration.length}. Give more text, or --set {smaller}."
        )
    windows = tokens[: available * calibration.length].reshape(available, -1)
    return torch.from_numpy(
        np.random.default_rng(calibration.seed).permutation(windows)[: calibration.samples]
    )


def random_windows(model: MetaModel, limit: int | None) -> torch.Tensor:
    """Enough tokens to learn the size of each layer's input."""
    shape = (1, min(_WINDOW_TOKENS, limit or _WINDOW_TOKENS))
    return torch.randint(model.embedding.outputs, shape, generator=torch.Generator().manual_seed(0))

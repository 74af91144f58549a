"""Rounds the head to 8 bits, for the inputs that it really gets.

In some models a few of those are hundreds of times the others. They magnify the rounding of their weights,
and ovbench's kernel would round their neighbours away. So part of their size is moved into the weights.
"""

import numpy as np
import torch

from ovbench.compression.fit.gptq import Gptq
from ovbench.compression.fit.grid import grid_of_rows
from ovbench.compression.schemes.encoded import Encoded

_STRENGTHS = (0.0, 0.15, 0.3, 0.45, 0.6)  # Powers of each input's size.
_KERNEL_SPAN = 64  # Inputs that share a scale in ovbench's kernel.
_TRIAL_ROWS, _TRIAL_TOKENS = 512, 512
_SLAB_WEIGHTS = 1 << 24


def fit_head(matrix: torch.Tensor, inputs: torch.Tensor, is_first: torch.Tensor, damping: float) -> Encoded:
    """`inputs` is tokens by width."""
    gptq, sizes = Gptq.of(inputs, is_first, damping), inputs.norm(dim=0)
    sizes = (sizes / sizes.median().clamp(min=1e-20)).clamp(min=1)

    def rounded(rows: torch.Tensor, strength: float) -> Encoded:
        grid = grid_of_rows(scaled := rows / (factors := sizes**-strength))
        return grid.encode(gptq.smoothed(factors).round(scaled, grid))

    def error(strength: float) -> float:
        rows, x = (
            part[:: max(1, len(part) // most)]
            for part, most in ((matrix, _TRIAL_ROWS), (inputs, _TRIAL_TOKENS))
        )
        encoded = rounded(rows, strength)
        weights = torch.from_numpy(encoded.values * encoded.scale).to(x.device)
        return (_as_in_kernel(x * sizes**-strength) @ weights.t() - x @ rows.t()).var(-1).mean().item()

    best = min(_STRENGTHS, key=error)
    slabs = [rounded(rows, best) for rows in matrix.split(max(1, _SLAB_WEIGHTS // matrix.shape[1]))]
    values, scale = (np.concatenate([getattr(slab, key) for slab in slabs]) for key in ("values", "scale"))
    return Encoded(values, scale, smooth=(sizes**-best).cpu().numpy() if best else None)


def _as_in_kernel(x: torch.Tensor) -> torch.Tensor:
    spans = x.split(_KERNEL_SPAN, dim=-1)
    steps = [span.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127 for span in spans]
    return torch.cat([(span / step).round() * step for span, step in zip(spans, steps, strict=True)], dim=-1)

"""Measures what rounding a layer's input to 8 bits would do."""

from collections.abc import Callable, Sequence

import torch

from ovbench.compression.schemes.encoded import ACTIVATION_LEVELS, SMALLEST_EXTENT, Encoded
from ovbench.models.slots import Group, tapped

Forward = Callable[[torch.Tensor], torch.Tensor]
Distance = Callable[[torch.Tensor, torch.Tensor], float]


def activation_error(
    group: Group,
    layer: Encoded,
    forward: Forward,
    probes: Sequence[tuple[torch.Tensor, torch.Tensor]],
    distance: Distance,
) -> float:
    """`probes` pairs inputs of `forward` with its exact outputs."""
    with tapped(dict.fromkeys(group, lambda x: simulate(layer, x))):
        return sum(distance(forward(given), exact) for given, exact in probes) / len(probes)


def simulate(layer: Encoded, x: torch.Tensor) -> torch.Tensor:
    quantizer = layer.quantizer
    assert quantizer and layer.smooth is not None
    factors = torch.from_numpy(layer.smooth).to(x.device)
    if quantizer.per_token:
        factors = factors / (x * factors).abs().amax(-1, keepdim=True).clamp(min=SMALLEST_EXTENT)
    step = (quantizer.high - quantizer.low) / (ACTIVATION_LEVELS - 1)
    levels = ((x * factors).clamp_(quantizer.low, quantizer.high) - quantizer.low).div_(step).round_()
    return levels.mul_(step).add_(quantizer.low).div_(factors)


def hidden_distance(changed: torch.Tensor, exact: torch.Tensor) -> float:
    """Relative error, token by token: in a plain norm, a few huge tokens would hide all the others."""
    return ((changed - exact).square().sum(-1) / exact.square().sum(-1).clamp(min=1e-20)).mean().sqrt().item()


def logit_distance(changed: torch.Tensor, exact: torch.Tensor) -> float:
    """The root of the KL divergence, which also grows in proportion to a small error."""
    exact, changed = exact.log_softmax(-1), changed.log_softmax(-1)
    return (exact.exp() * (exact - changed)).sum(-1).mean().clamp(min=0).sqrt().item()

"""Mixtures of experts, with a slot for each matrix of each expert. Their routers stay as they are."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from ovbench.models.slots import Group, Slot

ROLES = ("gate_proj", "up_proj", "down_proj")
_PLAIN = re.compile(r"(Qwen3Moe|Qwen3_5Moe|Mixtral|GraniteMoe\w*|Gemma4Text)Experts")
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu"}


@dataclass(frozen=True)
class Clamping:
    """gpt-oss gives its gate and its up a limit, and has a steeper sigmoid."""

    limit: float
    steepness: float


class Mixture(Slot):
    """The experts of one block. While they are empty it is itself the stand-in, which is given the
    tokens side by side with their routing."""

    def __init__(
        self,
        name: str,
        marker: int,
        count: int,
        chosen: int,
        width: int,
        inner: int,
        activation: str | Clamping,
    ) -> None:
        super().__init__(name, width + 2 * chosen, width, marker, biased=False, transposed=False)
        self.chosen, self.has_gelu = chosen, activation == "gelu"
        self.clamping = clamping = activation if isinstance(activation, Clamping) else None
        # A plain list, so that the exporter does not trace thousands of modules.
        self.experts = [
            tuple(
                Slot(
                    f"{name}.{expert}.{role}", *sizes, 0, biased=bool(clamping), transposed=False,
                    stack=f"{name}.{role}",
                )
                for role, sizes in zip(ROLES, ((width, inner), (width, inner), (inner, width)), strict=True)
            )
            for expert in range(count)
        ]  # fmt: skip

    @property
    def groups(self) -> list[Group]:
        return [
            tuple(slot for expert in self.experts for slot in expert[:2]),
            *(expert[2:] for expert in self.experts),
        ]

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if self.experts[0][0].values is None:
            return super().forward(torch.cat([x, chosen.to(x.dtype), shares], dim=-1))
        output = torch.zeros_like(x)
        # An expert that calibration watches gets every token, so that none goes unseen.
        is_watched = [
            not torch.is_grad_enabled() and any(slot.tap for slot in expert) for expert in self.experts
        ]
        for index in sorted(range(len(self.experts)), key=lambda index: not is_watched[index]):
            tokens, ranks = torch.where(chosen == index)
            answers = self._run(index, x)[tokens] if is_watched[index] else self._run(index, x[tokens])
            output.index_add_(0, tokens, answers * shares[tokens, ranks, None])
        return output

    def _run(self, index: int, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self.experts[index]
        if self.has_gelu:
            return down(functional.gelu(gate(x), approximate="tanh") * up(x))
        if not self.clamping:
            return down(functional.silu(gate(x)) * up(x))
        limit, opening = self.clamping.limit, gate(x).clamp(max=self.clamping.limit)
        return down(
            opening * torch.sigmoid(self.clamping.steepness * opening) * (up(x).clamp(-limit, limit) + 1)
        )


def replace_experts(model: nn.Module, chosen: int, next_marker: Callable[[], int]) -> list[Mixture]:
    """Those of other kinds stay, and are refused as matrices outside linear layers."""
    mixtures = []
    for name, layer in list(model.named_modules()):
        kind, attributes = type(layer).__name__, vars(layer) | dict(layer.named_children())
        activation: str | Clamping | None = _ACTIVATIONS.get(type(attributes.get("act_fn")).__name__)
        if kind == "GptOssExperts":
            count, inner, width = layer.get_parameter("down_proj").shape
            activation = Clamping(attributes["limit"], attributes["alpha"])
        elif _PLAIN.fullmatch(kind) and activation:
            count, width, inner = layer.get_parameter("down_proj").shape
        else:
            continue
        mixtures.append(Mixture(name, next_marker(), count, chosen, width, inner, activation))
        model.set_submodule(name, mixtures[-1])
    return mixtures

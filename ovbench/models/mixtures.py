"""Mixtures of experts, with a slot for each matrix of each expert. Their routers stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from ovbench.models.slots import Group, Slot

ROLES = ("gate_proj", "up_proj", "down_proj")
_PLAIN = ("Qwen3MoeExperts", "MixtralExperts")
_SILU = ("SiLU", "SiLUActivation")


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
        clamping: Clamping | None = None,
    ) -> None:
        super().__init__(name, width + 2 * chosen, width, marker, biased=False, transposed=False)
        self.chosen, self.clamping = chosen, clamping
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
        if not self.clamping:
            return down(functional.silu(gate(x)) * up(x))
        limit, opening = self.clamping.limit, gate(x).clamp(max=self.clamping.limit)
        return down(
            opening * torch.sigmoid(self.clamping.steepness * opening) * (up(x).clamp(-limit, limit) + 1)
        )


class _GraniteBlock(nn.Module):
    """Granite's own router sorts the tokens, in a way that cannot be traced."""

    def __init__(self, router: nn.Module, experts: Mixture) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        scores, chosen = self.router.get_submodule("layer")(tokens).topk(self.experts.chosen, dim=-1)
        return self.experts(tokens, chosen, scores.softmax(-1)).reshape(x.shape)


def replace_experts(model: nn.Module, chosen: int, next_marker: Callable[[], int]) -> list[Mixture]:
    """Those of other kinds stay, and are refused as matrices outside linear layers."""
    mixtures = []
    for name, layer in list(model.named_modules()):
        kind, attributes = type(layer).__name__, vars(layer) | dict(layer.named_children())
        is_silu = type(attributes.get("act_fn") or attributes.get("activation")).__name__ in _SILU
        if kind in _PLAIN and is_silu:
            count, width, inner = layer.get_parameter("down_proj").shape
            mixtures.append(Mixture(name, next_marker(), count, chosen, width, inner))
            model.set_submodule(name, mixtures[-1])
        elif kind == "GptOssExperts":
            count, inner, width = layer.get_parameter("down_proj").shape
            mixtures.append(
                Mixture(
                    name,
                    next_marker(),
                    count,
                    chosen,
                    width,
                    inner,
                    Clamping(attributes["limit"], attributes["alpha"]),
                )
            )
            model.set_submodule(name, mixtures[-1])
        elif kind == "GraniteMoeMoE" and is_silu:
            count, width, inner = layer.get_parameter("output_linear.weight").shape
            mixtures.append(Mixture(f"{name}.experts", next_marker(), count, chosen, width, inner))
            model.set_submodule(name, _GraniteBlock(attributes["router"], mixtures[-1]))
    return mixtures

"""Rounding with error compensation (GPTQ), along the main directions of a layer's inputs.

A few thousand tokens say little of the other directions. Leaving those out also spares the Hessian itself,
which would take longer than the pass through the model.
"""

from dataclasses import dataclass, replace

import torch

from ovbench.compression.fit.grid import Grid
from ovbench.models.products import product
from ovbench.system.errors import OvbenchError

_CHUNK = 64  # Inputs whose errors are passed on together.
_TOKENS_A_DIRECTION = 32
_USUAL_SHARE = 0.7
_SINK_SIZE = 10  # Times the median token.
_SINK_SHARE = 1  # Together, the sinks count as much as all other tokens.
_SINK_DAMPING = 1e-3
_MOST_SINKS = 128


@dataclass(frozen=True)
class _Chunk:
    directions: torch.Tensor  # Its inputs by the directions.
    response: torch.Tensor  # The same shape: how its weights answer an error that was left along each.
    factor: torch.Tensor  # The upper triangular U with U'U = inverse(its Hessian, once later ones answer).


@dataclass(frozen=True)
class Gptq:
    """What the layers that read one tensor share."""

    order: torch.Tensor  # Of the inputs, the most important first.
    chunks: list[_Chunk]

    @classmethod
    def of(cls, inputs: torch.Tensor, is_first: torch.Tensor, damping: float) -> "Gptq":
        """`inputs` is tokens by inputs, and `is_first` marks the tokens that begin a window.

        Those become attention sinks, as huge tokens are. Every later token reads them, so their errors harm
        a whole text, and each is a direction of its own.
        """
        sizes = inputs.norm(dim=1)
        if not sizes.isfinite().all():
            raise OvbenchError(
                "Rounding met activations that are not finite. Check the checkpoint's weights."
            )
        is_sink = is_first | (sizes > _SINK_SIZE * sizes.median())
        usual, sinks = inputs[~is_sink], inputs[is_sink][:_MOST_SINKS]
        sinks *= (_SINK_SHARE * max(1, len(usual)) / max(1, len(sinks))) ** 0.5
        # Each input is damped by its own size, as a few are a thousand times the others.
        energy = usual.square().sum(0)
        energy.clamp_(min=1e-4 * energy.median().item() + 1e-10 * energy.mean().item() + 1e-20)
        directions = _main_directions(usual.div_(energy.sqrt())) * energy.sqrt()
        rest = (energy - directions.square().sum(0)).clamp_(min=0)
        # An input that is quiet in this text may be loud in another.
        alone = rest + damping * energy + _USUAL_SHARE * rest.median() + _SINK_DAMPING * sinks.square().sum(0)
        return cls.of_hessian(torch.cat([directions, sinks]), alone)

    @classmethod
    def of_hessian(cls, directions: torch.Tensor, alone: torch.Tensor) -> "Gptq":
        """The Hessian is `directions' directions + diag(alone)`."""
        order = (alone + directions.square().sum(0)).argsort(descending=True, stable=True)
        # What an error along the directions costs, when the inputs after a chunk make up for it.
        cost, chunks = torch.eye(len(directions), dtype=torch.float64, device=alone.device), []
        for inputs in reversed(order.split(_CHUNK)):
            along = directions[:, inputs].t().double()
            weighed = along @ cost
            inverse = torch.linalg.inv(weighed @ along.t() + alone[inputs].double().diag())
            response = inverse @ weighed
            cost -= weighed.t() @ response
            factor = torch.linalg.cholesky(inverse, upper=True)
            chunks.append(_Chunk(along.float(), response.float(), factor.float()))
        return cls(order, chunks[::-1])

    @property
    def importance(self) -> torch.Tensor:
        """What an error in each input's weight costs, once the later ones have made up for it."""
        return torch.cat([chunk.factor.diagonal() for chunk in self.chunks]).pow(-2)[self.order.argsort()]

    def smoothed(self, factors: torch.Tensor) -> "Gptq":
        """For inputs that are multiplied by these."""
        parts = zip(self.chunks, factors[self.order].split(_CHUNK), strict=True)
        chunks = [
            _Chunk(chunk.directions * part[:, None], chunk.response / part[:, None], chunk.factor / part)
            for chunk, part in parts
        ]
        return replace(self, chunks=chunks)

    def round(self, matrix: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Counts of steps, by groups. The groups stay in place, and so do zeros."""
        columns, group_size = matrix.t().contiguous(), matrix.shape[1] // grid.steps.shape[1]
        by_group = [part[..., 0].t().contiguous() for part in (grid.steps, grid.lowest, grid.highest)]
        left = columns.new_zeros(self.chunks[0].directions.shape[1], len(matrix))  # Along each direction.
        for chunk, inputs in zip(self.chunks, self.order.split(_CHUNK), strict=True):
            exact, local = columns[inputs], chunk.factor / chunk.factor.diagonal()[:, None]
            steps, lowest, highest = (part[inputs // group_size] for part in by_group)
            is_kept, errors = exact != 0, torch.empty_like(exact)
            counts = product(chunk.response, left).add_(exact)
            rows = zip(counts, steps, lowest.mul_(is_kept), highest.mul_(is_kept), errors, strict=True)
            for index, (column, step, low, high, error) in enumerate(rows):
                torch.addmv(column, errors[:index].t(), local[:index, index], alpha=-1, out=error)
                torch.div(error, step, out=column).round_().clamp_(low, high)
                error.addcmul_(column, step, value=-1)
            left += product(chunk.directions.t(), exact.addcmul_(counts, steps, value=-1))
            columns[inputs] = counts
        return grid.grouped(columns.t().contiguous())


def _main_directions(tokens: torch.Tensor) -> torch.Tensor:
    """The tokens' projection on a subspace that a step of the power method finds."""
    rank = min(len(tokens) // _TOKENS_A_DIRECTION, tokens.shape[1])
    random = torch.Generator(tokens.device).manual_seed(0)
    mixed = torch.randn(rank, len(tokens), generator=random, device=tokens.device)
    for _ in range(2):
        mixed = torch.linalg.qr(product(tokens, product(mixed, tokens).t())).Q.t()
    return product(mixed, tokens)

"""The places of a model's large matrices, and the blocks that they make."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ovbench.models.products import linear

FIRST_MARKER = 70_001

Tap = Callable[[torch.Tensor], torch.Tensor | None]


class Slot(nn.Module):
    """Where a linear layer was. Filled, it is that layer. Empty, it is a cheap stand-in of the same
    shapes, whose marker value finds it again in an exported graph."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        marker: int,
        *,
        biased: bool,
        transposed: bool,
        stack: str | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.marker = marker
        self.biased = biased
        self.transposed = transposed  # GPT-2 stores inputs by outputs.
        self.stored_as = name
        self.stack = stack  # Of an expert: the layer of the graph that it is a part of.
        if not stack:
            self.weight = nn.Parameter(torch.full((1, inputs), 1 / inputs))
            self.spread = nn.Parameter(torch.full((outputs, 1), float(marker)))
        self.values: torch.Tensor | None = None
        self.offsets: torch.Tensor | None = None
        self.tap: Tap | None = None  # Sees the input, and may return another.

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def in_graph(self) -> str:
        return self.stack or self.name

    @property
    def matrix(self) -> torch.Tensor:
        """Outputs by inputs."""
        if self.values is None:
            # The tracer reads every property, and forgives only this error.
            raise AttributeError(f"{self.name} is empty")
        return self.values

    def is_named(self, pattern: str) -> bool:
        return fnmatch.fnmatchcase(self.name, pattern) or fnmatch.fnmatchcase(self.name, f"*.{pattern}")

    def bias_array(self) -> np.ndarray | None:
        return None if self.offsets is None else self.offsets.cpu().numpy()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.tap and (replaced := self.tap(x)) is not None:
            x = replaced
        if self.values is not None:
            return linear(x, self.values, self.offsets)
        # The sine keeps OpenVINO from folding a following scale or bias into the stand-in.
        return functional.linear(functional.linear(x, self.weight), self.spread).sin()


class EmbeddingSlot(Slot):
    """The token table. Its matrix is vocabulary by width, like the head's."""

    def __init__(self, name: str, width: int, vocabulary: int, marker: int, scale: float | None) -> None:
        super().__init__(name, width, vocabulary, marker, biased=False, transposed=False)
        self._scale = scale
        self.read_rows: Callable[[torch.Tensor], torch.Tensor] | None = None  # In place of the whole table.
        self.weight = nn.Parameter(torch.linspace(0, 1, vocabulary)[:, None])
        self.spread = nn.Parameter(torch.full((width, 1), float(marker)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.values is not None:
            rows = functional.embedding(x, self.values)
        elif self.read_rows:
            rows = self.read_rows(x.cpu()).to(x.device)
        else:
            rows = functional.linear(functional.embedding(x, self.weight), self.spread).sin()
        return rows * self._scale if self._scale else rows


class SideBySide(nn.ModuleList):
    """Tables that the architecture keeps as one."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(tokens) for table in self], dim=-1)


Group = tuple[Slot, ...]  # Linear layers that read the same tensor.


@dataclass(frozen=True)
class Block:
    module: nn.Module
    groups: tuple[Group, ...]

    @property
    def slots(self) -> list[Slot]:
        return [slot for group in self.groups for slot in group]

    @property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots)


@contextlib.contextmanager
def tapped(taps: dict[Slot, Tap]) -> Iterator[None]:
    try:
        for slot, tap in taps.items():
            slot.tap = tap
        yield
    finally:
        for slot in taps:
            slot.tap = None


def sum_over_inputs(
    slots: Sequence[Slot], statistic: Callable[[torch.Tensor], torch.Tensor], run: Callable[[], object]
) -> dict[Slot, torch.Tensor]:
    """A statistic of the tokens that each layer is given during `run`."""
    sums: dict[Slot, torch.Tensor] = {}

    def accumulate(slot: Slot, x: torch.Tensor) -> None:
        term = statistic(x.flatten(0, -2))
        sums[slot] = sums[slot].add_(term) if slot in sums else term

    with tapped({slot: functools.partial(accumulate, slot) for slot in slots}):
        run()
    return sums

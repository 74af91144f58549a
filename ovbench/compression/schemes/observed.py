"""What calibration shows a scheme."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ovbench.compression.schemes.sensitivity import Distance, Forward
from ovbench.models.slots import Group, Tap, tapped


@dataclass
class Observed:
    """What calibration saw of one part of the model."""

    groups: Sequence[Group]
    forward: Forward
    distance: Distance
    kept_tokens: int = 0  # Of each window.
    probes: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    extremes: dict[Group, list[np.ndarray]] = field(default_factory=dict)
    _kept: dict[Group, list[np.ndarray]] = field(default_factory=dict)

    def note_input(self, group: Group, x: torch.Tensor) -> None:
        tokens = x.flatten(0, -2)
        self.extremes.setdefault(group, []).append(
            torch.stack([tokens.amin(0), tokens.amax(0)]).cpu().numpy()
        )
        if self.kept_tokens:
            # Counted from the end, which spares a window's first token: its huge values are not typical.
            spaced = tokens.flip(0)[:: max(1, len(tokens) // self.kept_tokens)][: self.kept_tokens]
            self._kept.setdefault(group, []).append(spaced.cpu().numpy().copy())

    def tokens(self, group: Group) -> np.ndarray:
        """Inputs of the group, with every window among the first."""
        return np.stack(self._kept[group], axis=1).reshape(-1, group[0].inputs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def watcher(group: Group) -> Tap:
            return lambda x: self.note_input(group, x)

        with tapped({group[0]: watcher(group) for group in self.groups}):
            yield

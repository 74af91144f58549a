"""Turns the linear layers of a block, or the head, into what a recipe stores."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ovbench.compress.encoded import Encoded, round_rows
from ovbench.compress.hollow import Group, Slot, Tap, tapped
from ovbench.compress.recipe import Quantize
from ovbench.compress.sensitivity import Distance, Forward, activation_error

# Each call of NNCF has a fixed cost, and takes several times the memory of the weights that it is given.
NNCF_BATCH_WEIGHTS = 32_000_000


@dataclass
class Observed:
    """What calibration saw of one part of the model."""

    groups: Sequence[Group]
    forward: Forward
    distance: Distance
    probes: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    extremes: dict[Group, list[np.ndarray]] = field(default_factory=dict)

    def note_input(self, group: Group, x: torch.Tensor) -> None:
        tokens = x.flatten(0, -2)
        self.extremes.setdefault(group, []).append(
            torch.stack([tokens.amin(0), tokens.amax(0)]).cpu().numpy()
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def watcher(group: Group) -> Tap:
            return lambda x: self.note_input(group, x)

        with tapped({group[0]: watcher(group) for group in self.groups}):
            yield


def encode_weights(slot: Slot, settings: Quantize | None, *, pruned: bool = False) -> Encoded:
    """For a matrix whose input stays float. Only the sparse kernel makes integer products of it."""
    if settings is None:
        return Encoded(slot.matrix.cpu().numpy())
    return round_rows(slot.matrix, 63 if pruned and settings.overflow_fix else 127)


def encode_w8a8(observed: Observed, settings: Quantize) -> tuple[dict[Slot, Encoded], dict[str, float]]:
    """The layers that tolerate int8 activations, and the error measured for every layer."""
    from ovbench.compress.nncf_w8a8 import quantize_groups

    candidates: dict[Slot, Encoded] = {}
    for batch in _batches(observed.groups):
        candidates |= quantize_groups({group: observed.extremes[group] for group in batch}, settings)
    tolerant: dict[Slot, Encoded] = {}
    errors: dict[str, float] = {}
    for group in observed.groups:
        quantizer = candidates[group[0]].quantizer
        assert quantizer is not None
        error = activation_error(group, quantizer, observed.forward, observed.probes, observed.distance)
        errors |= {slot.name: round(error, 5) for slot in group}
        if error <= settings.max_activation_error:
            tolerant |= {slot: candidates[slot] for slot in group}
    return tolerant, errors


def _batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    batch: list[Group] = []
    for group in groups:
        if batch and sum(slot.size for member in (*batch, group) for slot in member) > NNCF_BATCH_WEIGHTS:
            yield batch
            batch = []
        batch.append(group)
    yield batch

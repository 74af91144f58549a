"""Turns the linear layers of a block, or the head, into what a recipe stores."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ovbench.compress.encoded import PER_TOKEN, Encoded, round_rows
from ovbench.compress.hollow import Group, HollowModel, Slot, Tap, tapped
from ovbench.compress.recipe import Quantize
from ovbench.compress.sensitivity import Distance, Forward, activation_error
from ovbench.errors import InputError

# Each call of NNCF has a fixed cost, and takes several times the memory of the weights that it is given.
NNCF_BATCH_WEIGHTS = 32_000_000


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


def require_groups_fit(model: HollowModel, name: str, settings: Quantize) -> None:
    for slot in model.block_slots if settings.is_4bit else ():
        if slot.inputs % settings.group_size:
            divisor = int(np.gcd.reduce([slot.inputs for slot in model.block_slots] + [128]))
            raise InputError(
                f"{name}: the group size {settings.group_size} does not divide the {slot.inputs} inputs of "
                f"{slot.name}. Use --set quantize.group_size={divisor}."
            )


def encode_weights(slot: Slot, settings: Quantize | None, *, pruned: bool = False) -> Encoded:
    """For a matrix whose input stays float. Only the sparse kernel makes integer products of it.

    4-bit recipes keep the embedding and the head in 8 bits, as NNCF does.
    """
    if settings is None:
        return Encoded(slot.matrix.cpu().numpy())
    if settings.scheme == "bf16":
        return Encoded(slot.matrix.bfloat16().view(torch.uint16).cpu().numpy(), element_type="bf16")
    if settings.scheme == "fp16":
        if max(slot.matrix.max(), -slot.matrix.min()) > torch.finfo(torch.float16).max:
            raise InputError(f"{slot.name} has weights beyond the range of fp16. Use the bf16 recipe.")
        return Encoded(slot.matrix.half().cpu().numpy())
    # The sparse kernel is faster on 7 bits. But what w8a8 leaves float has huge inputs, which need all 8.
    narrow = pruned and settings.overflow_fix and not settings.has_int8_inputs
    return round_rows(slot.matrix, 63 if narrow else 127)


def encode_4bit(
    groups: Sequence[Group], observed: Observed | None, settings: Quantize
) -> dict[Slot, Encoded]:
    from ovbench.compress.nncf_4bit import compress_group

    encoded: dict[Slot, Encoded] = {}
    for group in groups:
        encoded |= compress_group(
            group, observed.tokens(group) if observed and settings.needs_text else None, settings
        )
    return encoded


def encode_w8a8(observed: Observed, settings: Quantize) -> tuple[dict[Slot, Encoded], dict[str, float]]:
    """The layers that tolerate int8 activations, and the error measured for every layer."""
    from ovbench.compress.nncf_w8a8 import quantize_groups

    candidates: dict[Slot, Encoded] = {}
    for batch in _batches(observed.groups):
        candidates |= quantize_groups({group: observed.extremes[group] for group in batch}, settings)
    candidates = with_scheme(candidates, settings)
    tolerant: dict[Slot, Encoded] = {}
    errors: dict[str, float] = {}
    for group in observed.groups:
        error = activation_error(
            group, candidates[group[0]], observed.forward, observed.probes, observed.distance
        )
        errors |= {slot.name: round(error, 5) for slot in group}
        if error <= settings.max_activation_error:
            tolerant |= {slot: candidates[slot] for slot in group}
    return tolerant, errors


def with_scheme(static: dict[Slot, Encoded], settings: Quantize) -> dict[Slot, Encoded]:
    """w8a8-dynamic keeps the smoothing and the weights, and replaces the calibrated range."""
    if settings.scheme != "w8a8-dynamic":
        return static
    return {slot: dataclasses.replace(encoded, quantizer=PER_TOKEN) for slot, encoded in static.items()}


def _batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    batch: list[Group] = []
    for group in groups:
        if batch and sum(slot.size for member in (*batch, group) for slot in member) > NNCF_BATCH_WEIGHTS:
            yield batch
            batch = []
        batch.append(group)
    yield batch

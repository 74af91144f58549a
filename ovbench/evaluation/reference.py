"""The source model's logits, kept as the head's inputs, which are a hundredth of their size.

They are computed a block at a time, so the source never has to fit in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovbench.errors import InputError
from ovbench.sources.source import Source
from ovbench.system.console import Progress

_WINDOWS_AT_ONCE = 32
_AFTER_HEAD = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass(frozen=True)
class Reference:
    folder: Path

    def logits(self, window: int, rows_at_once: int) -> Iterator[np.ndarray]:
        """For all positions of the window but its last."""
        head, bias = (np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ("head", "bias"))
        hidden = np.load(self.folder / f"{window}.npy")[:-1]
        for start in range(0, len(hidden), rows_at_once):
            yield hidden[start : start + rows_at_once] @ head.T + bias


def write_reference(source: Source, windows: np.ndarray, folder: Path, trust_remote_code: bool) -> Reference:
    import torch

    from ovbench.models.activations import Activations
    from ovbench.models.hollow import HollowModel, open_weights

    if any(source.config.get(key) not in (None, 1) for key in _AFTER_HEAD):
        raise InputError(
            "This architecture rescales its logits after the head, which ovbench does not follow."
        )
    torch.set_grad_enabled(False)
    model = HollowModel(source, trust_remote_code)
    model.attach(open_weights(model))
    model.move_to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    starts = range(0, len(windows), _WINDOWS_AT_ONCE)
    progress = Progress(f"Running {source.name} itself, to compare with", len(starts) * len(model.blocks))
    for start in starts:
        activations = Activations(model, torch.from_numpy(windows[start : start + _WINDOWS_AT_ONCE]))
        for block in model.blocks:
            with model.filled(block.slots):
                activations.advance(block)
            progress.advance()
        for index, hidden in enumerate(activations.hidden, start):
            np.save(folder / f"{index}.npy", activations.head_input(hidden)[0].cpu().numpy())
    with model.filled([model.head]):
        bias = model.head.bias_array()
        np.save(folder / "head.npy", model.head.matrix.cpu().numpy())
        np.save(folder / "bias.npy", np.zeros(1, np.float32) if bias is None else bias)
    return Reference(folder)

"""The source model's logits, kept as the head's inputs, which are a hundredth of their size.

They are computed a block at a time, so the source never has to fit in memory.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovbench.bench.scoring.windows import Windows
from ovbench.models.source import Source
from ovbench.system.console import Progress
from ovbench.system.errors import InputError

_WINDOWS_AT_ONCE = 32


@dataclass(frozen=True)
class Reference:
    folder: Path
    scale: float = 1.0  # This and the cap come after the head.
    cap: float | None = None

    def logits(self, window: int, positions: np.ndarray) -> np.ndarray:
        head, bias, hidden = (
            np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ("head", "bias", window)
        )
        logits = hidden[positions] @ head.T + bias
        logits *= self.scale
        return self.cap * np.tanh(logits / self.cap) if self.cap else logits


def write_reference(source: Source, windows: Windows, folder: Path, trust_remote_code: bool) -> Reference:
    import torch

    from ovbench.models.activations import Activations
    from ovbench.models.meta_model import MetaModel, open_weights

    torch.set_grad_enabled(False)
    model = MetaModel(source, trust_remote_code)
    model.attach(open_weights(model))
    model.move_to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    lengths = windows.lengths
    batches = np.split(np.argsort(lengths), range(_WINDOWS_AT_ONCE, len(lengths), _WINDOWS_AT_ONCE))
    progress = Progress(f"Running {source.name} itself, to compare with", len(batches) * len(model.blocks))
    for batch in batches:
        activations = Activations(model, torch.from_numpy(windows.tokens[batch, : lengths[batch].max()]))
        for block in model.blocks:
            with model.filled(block.slots):
                activations.advance(block)
            progress.advance()
        for index, hidden in zip(batch, activations.hidden, strict=True):
            np.save(folder / f"{index}.npy", activations.head_input(hidden)[0].cpu().numpy())
    with model.filled([model.head]):
        bias = model.head.bias_array()
        np.save(folder / "head.npy", model.head.matrix.cpu().numpy())
        np.save(folder / "bias.npy", np.zeros(1, np.float32) if bias is None else bias)
        expected = activations.logits(hidden[:, -1:])[0].cpu().numpy()
    config = model.module.config
    scales = (1.0, 1 / (getattr(config, "logits_scaling", None) or 1), getattr(config, "logit_scale", None))
    # Not every architecture heeds these settings, so the model's own logits decide.
    for scale in (scale for scale in scales if isinstance(scale, int | float)):
        reference = Reference(folder, scale, getattr(config, "final_logit_softcapping", None))
        if np.abs(reference.logits(index, np.array([-1])) - expected).max() <= 1e-3 * np.abs(expected).max():
            return reference
    raise InputError(
        "This architecture changes its logits after the head in a way that ovbench cannot follow."
    )

"""The source model's logits, kept as the head's inputs, which are a hundredth of their size.

They are computed once, a block at a time, so the source never has to fit in memory. They tell much of the
scored text, so they are kept in the user's cache, and not with the results.
"""

import contextlib
import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from ovbench.bench.scoring.windows import Windows
from ovbench.models.source import Source
from ovbench.system.child import call_in_child, importing
from ovbench.system.console import Progress
from ovbench.system.errors import InputError
from ovbench.system.files import cache_folder, folder_lock, hash_json, read_json_object
from ovbench.system.machine import require_disk
from ovbench.system.scratch import scratch_folder

_FORMAT, _RUN_BY = 1, ("ovbench", "transformers")
_KEPT_BYTES = 4e9  # Beyond the newest, which always stays.
_WINDOWS_AT_ONCE = 32
_AFTER_HEAD = "after-head.json"

ReferenceLogits = Callable[[int, np.ndarray], np.ndarray]  # Of a window, at these positions.


@dataclass(frozen=True)
class Reference:
    source: Source
    windows: Windows

    @property
    def is_stored(self) -> bool:
        return self._folder.exists()

    def store(self, trust_remote_code: bool) -> None:
        if not self.is_stored:
            call_in_child(self._store, trust_remote_code)
        with contextlib.suppress(OSError):
            self._folder.touch()  # Those that were used last are kept.

    def open(self) -> ReferenceLogits:
        return _open(self._folder, self.windows)

    @property
    def _folder(self) -> Path:
        inputs = [_FORMAT, self.source.content_hash, self.windows.digest, *map(metadata.version, _RUN_BY)]
        return cache_folder() / "references" / hash_json(inputs)[:24]

    def _store(self, trust_remote_code: bool) -> None:
        folder = self._folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with folder_lock(folder), scratch_folder(folder.parent) as scratch:
            if not self.is_stored:
                (draft := scratch / "draft").mkdir()
                _run_source(self.source, self.windows, draft, trust_remote_code)
                draft.rename(folder)
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            _remove_oldest(folder)


def _remove_oldest(newest: Path) -> None:
    others = sorted(set(newest.parent.glob("[!.]*")) - {newest}, key=lambda path: -path.stat().st_mtime)
    sizes = (sum(file.stat().st_size for file in folder.iterdir()) for folder in others)
    for folder, total in zip(others, list(itertools.accumulate(sizes)), strict=True):
        if total > _KEPT_BYTES:
            shutil.rmtree(folder)


def _open(folder: Path, windows: Windows) -> ReferenceLogits:
    head, bias, hidden = (
        np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("head", "bias", "hidden")
    )
    starts, after = _starts(windows), read_json_object(folder / _AFTER_HEAD)

    def logits(window: int, positions: np.ndarray) -> np.ndarray:
        found = hidden[starts[window] + positions] @ head.T
        if bias.size:
            found += bias
        if after["scale"] != 1:
            found *= after["scale"]
        return after["cap"] * np.tanh(found / after["cap"]) if after["cap"] else found

    return logits


def _starts(windows: Windows) -> np.ndarray:
    """Of each window among the stored tokens, and then their number."""
    return np.concatenate([[0], windows.lengths.cumsum()])


def _run_source(source: Source, windows: Windows, folder: Path, trust_remote_code: bool) -> None:
    with importing():
        import torch

        from ovbench.models.activations import Activations
        from ovbench.models.meta_model import MetaModel, open_weights

    torch.set_grad_enabled(False)
    model = MetaModel(source, trust_remote_code)
    model.attach(open_weights(model))
    model.move_to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    lengths, starts = windows.lengths, _starts(windows)
    shape = (int(starts[-1]), model.head.inputs)
    require_disk(folder, 4 * (model.head.size + shape[0] * shape[1]), "Storing the source's outputs")
    stored = np.lib.format.open_memmap(folder / "hidden.npy", "w+", np.float32, shape)
    batches = np.split(np.argsort(lengths), range(_WINDOWS_AT_ONCE, len(lengths), _WINDOWS_AT_ONCE))
    progress = Progress(f"Running {source.name} itself, to compare with", len(batches) * len(model.blocks))
    for batch in batches:
        tokens = torch.from_numpy(windows.tokens[batch, : lengths[batch].max()])
        activations = Activations(model, tokens, in_batches=True)
        for block in model.blocks:
            with model.filled(block.slots):
                activations.advance(block)
            progress.advance()
        outputs = (window for hidden in activations.hidden for window in activations.head_input(hidden))
        for index, output in zip(batch, outputs, strict=True):
            stored[starts[index] : starts[index + 1]] = output[: lengths[index]].cpu().numpy()
    stored.flush()
    with model.filled([model.head]):
        bias = model.head.bias_array()
        np.save(folder / "head.npy", model.head.matrix.cpu().numpy())
        np.save(folder / "bias.npy", np.empty(0, np.float32) if bias is None else bias)
        expected = activations.logits(activations.hidden[-1][:, -1:])[-1].cpu().numpy()
    config = model.module.config
    scales = (1.0, 1 / (getattr(config, "logits_scaling", None) or 1), getattr(config, "logit_scale", None))
    # Not every architecture heeds these settings, so the model's own logits decide.
    for scale in (scale for scale in scales if isinstance(scale, int | float)):
        after = {"scale": scale, "cap": getattr(config, "final_logit_softcapping", None)}
        (folder / _AFTER_HEAD).write_text(json.dumps(after))
        found = _open(folder, windows)(index, np.array([lengths[index] - 1]))
        if np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
            return
    raise InputError(
        "This architecture changes its logits after the head in a way that ovbench cannot follow."
    )

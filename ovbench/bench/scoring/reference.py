"""The source model's logits, kept as the head's inputs, which are a hundredth of their size.

Each window's are computed once, a block at a time, so the source never has to fit in memory. They tell much
of the scored text, so they are kept in the user's cache, and not with the results.
"""

import contextlib
import itertools
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from ovbench.bench.scoring.windows import Windows
from ovbench.models.sizes import Sizes
from ovbench.models.source import Source
from ovbench.system.child import call_in_child, importing
from ovbench.system.console import Progress
from ovbench.system.errors import InputError
from ovbench.system.files import cache_folder, folder_lock, hash_json, read_json_object
from ovbench.system.machine import require_disk
from ovbench.system.scratch import scratch_folder

_FORMAT, _RUN_BY = 2, ("ovbench", "transformers")
_KEPT_BYTES = 4e9  # Beyond the newest, which always stays.
_WINDOWS_AT_ONCE = 32
_AFTER_HEAD = "after-head.json"
_OF_HEAD = ("head.npy", "bias.npy", _AFTER_HEAD)
_QUICK_PRODUCTS = 2e12  # So few take no longer than to start another process.

ReferenceLogits = Callable[[int, np.ndarray], np.ndarray]  # Of a window, at these positions.


@dataclass(frozen=True)
class Reference:
    source: Source
    windows: Windows

    def missing(self, wanted: Sequence[int]) -> list[int]:
        """Those of these windows that are not stored."""
        stored = {path.name for path in self._folder.glob("*")}
        return [index for index in wanted if not stored.issuperset((*_OF_HEAD, f"{index}.npy"))]

    def store(self, wanted: Sequence[int], trust_remote_code: bool) -> None:
        sizes = Sizes.of(self.source.config)
        if self.missing(wanted):
            is_quick = not sizes or sizes.weights * self.windows.lengths.sum() < _QUICK_PRODUCTS
            call_in_child(
                self._store, range(len(self.windows.tokens)) if is_quick else wanted, trust_remote_code
            )
        with contextlib.suppress(OSError):
            self._folder.touch()  # Those that were used last are kept.

    def open(self) -> ReferenceLogits:
        return _open(self._folder)

    @property
    def _folder(self) -> Path:
        inputs = [_FORMAT, self.source.content_hash, self.windows.digest, *map(metadata.version, _RUN_BY)]
        return cache_folder() / "references" / hash_json(inputs)[:24]

    def _store(self, wanted: Sequence[int], trust_remote_code: bool) -> None:
        folder = self._folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with folder_lock(folder), scratch_folder(folder.parent) as scratch:
            if missing := self.missing(wanted):
                _run_source(self.source, self.windows, np.array(missing), scratch, trust_remote_code)
                folder.mkdir(exist_ok=True)
                for name in (*_OF_HEAD, *(f"{index}.npy" for index in missing)):
                    (scratch / name).replace(folder / name)
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            _remove_oldest(folder)


def _remove_oldest(newest: Path) -> None:
    others = sorted(set(newest.parent.glob("[!.]*")) - {newest}, key=lambda path: -path.stat().st_mtime)
    sizes = (sum(file.stat().st_size for file in folder.iterdir()) for folder in others)
    for folder, total in zip(others, list(itertools.accumulate(sizes)), strict=True):
        if total > _KEPT_BYTES:
            shutil.rmtree(folder)


def _open(folder: Path) -> ReferenceLogits:
    head, bias = (np.load(folder / name, mmap_mode="r") for name in _OF_HEAD[:2])
    after = read_json_object(folder / _AFTER_HEAD)

    def logits(window: int, positions: np.ndarray) -> np.ndarray:
        found = np.load(folder / f"{window}.npy", mmap_mode="r")[positions] @ head.T
        if bias.size:
            found += bias
        if after["scale"] != 1:
            found *= after["scale"]
        return after["cap"] * np.tanh(found / after["cap"]) if after["cap"] else found

    return logits


def _run_source(
    source: Source, windows: Windows, wanted: np.ndarray, folder: Path, trust_remote_code: bool
) -> None:
    with importing():
        import torch

        from ovbench.models.activations import Activations
        from ovbench.models.meta_model import MetaModel, open_weights

    torch.set_grad_enabled(False)
    model = MetaModel(source, trust_remote_code)
    model.attach(open_weights(model))
    model.move_to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    lengths = windows.lengths
    values = model.head.size + int(lengths[wanted].sum()) * model.head.inputs
    require_disk(folder, 4 * values, "Storing the source's outputs")
    batches = np.split(
        wanted[lengths[wanted].argsort()], range(_WINDOWS_AT_ONCE, len(wanted), _WINDOWS_AT_ONCE)
    )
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
            np.save(folder / f"{index}.npy", output[: lengths[index]].cpu().numpy())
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
        found = _open(folder)(index, np.array([lengths[index] - 1]))
        if np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
            return
    raise InputError(
        "This architecture changes its logits after the head in a way that ovbench cannot follow."
    )

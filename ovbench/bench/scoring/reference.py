"""The source model's logits, kept as the head's inputs, which are a hundredth of their size.

They tell much of the scored text, so they are kept in the user's cache, and not with the results.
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
from ovbench.text.openings import by_opening

_FORMAT, _RUN_BY = 3, ("ovbench", "transformers")
_KEPT_BYTES = 4e9  # Beyond the newest, which always stays.
_AFTER_HEAD = "after-head.json"
_OF_HEAD = ("head.npy", "bias.npy", _AFTER_HEAD)
_QUICK_PRODUCTS = 2e12  # So few take no longer than to start another process.

ReferenceLogits = Callable[[int, slice], np.ndarray]  # Of a window, for these of its scored tokens.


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
            tokens = sum(len(window.tokens) for window in self.windows.cut.windows)
            is_quick = not sizes or sizes.weights * tokens < _QUICK_PRODUCTS
            call_in_child(self._store, range(len(self.windows)) if is_quick else wanted, trust_remote_code)
        with contextlib.suppress(OSError):
            self._folder.touch()  # Those that were used last are kept.

    def open(self) -> ReferenceLogits:
        return _open(self._folder)

    @property
    def _folder(self) -> Path:
        return stored_folder(self.source, self.windows.digest)

    def _store(self, wanted: Sequence[int], trust_remote_code: bool) -> None:
        folder = self._folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.chmod(0o700)
        with folder_lock(folder), scratch_folder(folder.parent) as scratch:
            if missing := self.missing(wanted):
                _run_source(self.source, self.windows, missing, scratch, trust_remote_code)
                folder.mkdir(exist_ok=True)
                for name in (*_OF_HEAD, *(f"{index}.npy" for index in missing)):
                    (scratch / name).replace(folder / name)
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            _remove_oldest(folder)


def stored_folder(source: Source, work_hash: str) -> Path:
    inputs = [_FORMAT, source.content_hash, work_hash, *map(metadata.version, _RUN_BY)]
    return cache_folder() / "references" / hash_json(inputs)[:24]


def _remove_oldest(newest: Path) -> None:
    others = sorted(set(newest.parent.glob("[!.]*")) - {newest}, key=lambda path: -path.stat().st_mtime)
    sizes = (sum(file.stat().st_size for file in folder.iterdir()) for folder in others)
    for folder, total in zip(others, list(itertools.accumulate(sizes)), strict=True):
        if total > _KEPT_BYTES:
            shutil.rmtree(folder)


def _open(folder: Path) -> ReferenceLogits:
    head, bias = (np.load(folder / name, mmap_mode="r") for name in _OF_HEAD[:2])
    after = read_json_object(folder / _AFTER_HEAD)

    def logits(window: int, rows: slice) -> np.ndarray:
        found = np.load(folder / f"{window}.npy", mmap_mode="r")[rows] @ head.T
        if bias.size:
            found += bias
        if after["scale"] != 1:
            found *= after["scale"]
        return after["cap"] * np.tanh(found / after["cap"]) if after["cap"] else found

    return logits


def _run_source(
    source: Source, windows: Windows, wanted: Sequence[int], folder: Path, trust_remote_code: bool
) -> None:
    with importing():
        from ovbench.models.streamed import StreamedModel

    streamed = StreamedModel(source, trust_remote_code, keeps_blocks=False)
    model, chosen = streamed.model, [windows[index] for index in wanted]
    values = model.head.size + int(windows.counts[wanted].sum()) * model.head.inputs
    require_disk(folder, 4 * values, "Storing the source's outputs")
    progress = Progress(f"Running {source.name} itself, to compare with", len(wanted))
    groups = by_opening([window.tokens[: window.scored.argmax() - 1] for window in chosen])
    for at, first, inputs in streamed.head_inputs([window.tokens for window in chosen], groups):
        np.save(folder / f"{wanted[at]}.npy", inputs[np.flatnonzero(chosen[at].scored) - 1 - first])
        progress.advance()
    bias = model.head.bias_array()
    np.save(folder / "head.npy", model.head.matrix.cpu().numpy())
    np.save(folder / "bias.npy", np.empty(0, np.float32) if bias is None else bias)
    expected = streamed.logits_of(np.load(folder / f"{wanted[0]}.npy")[:1])
    config = model.module.config
    scales = (1.0, 1 / (getattr(config, "logits_scaling", None) or 1), getattr(config, "logit_scale", None))
    # Not every architecture heeds these settings, so the model's own logits decide.
    for scale in (scale for scale in scales if isinstance(scale, int | float)):
        after = {"scale": scale, "cap": getattr(config, "final_logit_softcapping", None)}
        (folder / _AFTER_HEAD).write_text(json.dumps(after))
        found = _open(folder)(wanted[0], slice(1))
        if np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
            return
    raise InputError(
        "This architecture changes its logits after the head in a way that ovbench cannot follow."
    )

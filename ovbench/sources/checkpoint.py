"""Reads a checkpoint's tensors one at a time."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.errors import InputError, summarize
from ovbench.files import read_json_object

if TYPE_CHECKING:
    import torch


def weight_files(folder: Path) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (folder / single).exists():
            return [folder / single]
        index = folder / f"{single}.index.json"
        if index.exists():
            shards = [
                folder / name for name in sorted(set(read_json_object(index).get("weight_map", {}).values()))
            ]
            for shard in shards:
                if not shard.exists():
                    raise InputError(f"{shard} is missing, though {index.name} lists it. Download it again.")
            return shards
    found = sorted(folder.glob("*.safetensors"))
    if not found:
        raise InputError(
            f"{folder} has no weights (*.safetensors or pytorch_model.bin). Give a full PyTorch checkpoint."
        )
    return found


class Checkpoint:
    """A file is mapped only while a tensor is copied out of it, so memory follows the tensor."""

    def __init__(self, folder: Path, base_prefix: str) -> None:
        self._folder = folder
        self._base_prefix = f"{base_prefix}."
        self._index: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in weight_files(folder):
            try:
                self._index |= {name: (path, shape) for name, shape in _shapes(path).items()}
            except Exception as error:
                raise InputError(
                    f"{path} is damaged, or holds more than tensors ({summarize(error)[:120]}). "
                    "Download it again; in a Git clone, run `git lfs pull`."
                ) from None

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._index

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if not self.has(name):
            raise InputError(
                f"{self._folder} lacks the tensor {name}. Check that its config and weights belong together."
            )
        stored = self._index[self._stored_name(name)][1]
        if stored != shape:
            raise InputError(
                f"{self._folder}: {name} has shape {list(stored)}, but config.json implies {list(shape)}. "
                "Check that they belong together."
            )

    def read(self, name: str) -> torch.Tensor:
        import torch
        from safetensors import safe_open

        stored = self._stored_name(name)
        path = self._index[stored][0]
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as tensors:
                tensor = tensors.get_tensor(stored).to(torch.float32, copy=True)
        else:
            tensor = _unpickle(path)[stored].to(torch.float32, copy=True)
        if tensor.numel() and not all(bound.isfinite() for bound in torch.aminmax(tensor)):
            raise InputError(f"{path}: {stored} holds NaN or infinite values. Use an intact checkpoint.")
        return tensor

    def _stored_name(self, name: str) -> str:
        # A checkpoint saved from the base model, as GPT-2's is, lacks the prefix.
        return name if name in self._index else name.removeprefix(self._base_prefix)


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    from safetensors import safe_open

    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
    with safe_open(path, "pt") as tensors:
        names = tensors.keys()
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}


def _unpickle(path: Path) -> dict[str, Any]:
    import zipfile

    import torch

    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

"""Reads a checkpoint's tensors one at a time."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.models.views import Header, View, in_own_layout
from ovbench.models.weight_files import weight_files
from ovbench.system.errors import InputError, summarize

if TYPE_CHECKING:
    import torch

_TORCH_TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
}


class Checkpoint:
    """A file is mapped only while a tensor is copied out of it, so memory follows the tensor."""

    def __init__(self, folder: Path, base_prefix: str = "", fp8_block: tuple[int, int] | None = None) -> None:
        self.folder = folder
        stored: dict[str, View] = {}
        self._base_prefix = f"{base_prefix}."
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            views = stored_views(path)
            if twice := next((name for name in views if name in self._files), None):
                raise InputError(
                    f"{self._files[twice]} and {path.name} both hold {twice}, so they are two models. "
                    f"Keep one in {folder}."
                )
            stored |= views
            self._files |= dict.fromkeys(views, path)
        self._views = in_own_layout(stored, fp8_block)
        self.headers = {name: view.header for name, view in self._views.items()}
        self.narrow_floats = sorted({view.stored_as for view in self._views.values()} - {""})

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self.headers

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if not self.has(name):
            raise InputError(
                f"{self.folder} lacks the tensor {name}. Check that its config and weights belong together."
            )
        header = self.headers[self._stored_name(name)]
        self._require_shape(name, header.shape, shape)
        if name.endswith(".weight") and header.dtype.upper() not in ("F64", "F32", "F16", "BF16", "FLOAT64"):
            raise InputError(
                f"{self.folder}: {name} is {header.dtype}, in a layout that ovbench cannot read. "
                "Use the float checkpoint."
            )

    def require_matrix(self, layer: str, outputs: int, inputs: int, transposed: bool) -> None:
        self.require(f"{layer}.weight", (inputs, outputs) if transposed else (outputs, inputs))

    def read_matrix(self, layer: str, transposed: bool) -> torch.Tensor:
        """Outputs by inputs."""
        stored = self.read(f"{layer}.weight")
        return stored.t().contiguous() if transposed else stored

    def read_rows(self, layer: str, rows: torch.Tensor) -> torch.Tensor:
        return self._views[self._stored_name(f"{layer}.weight")].read((rows,)).float()

    def matrix_type(self, layer: str) -> str:
        return self.headers[self._stored_name(f"{layer}.weight")].dtype

    def read(self, name: str) -> torch.Tensor:
        import torch

        tensor = self.raw(name, torch.float32)
        if tensor.numel() and not all(bound.isfinite() for bound in torch.aminmax(tensor)):
            raise InputError(f"{self.folder}: {name} holds NaN or infinite values. Use an intact checkpoint.")
        return tensor

    def raw(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._views[self._stored_name(name)].read(()).to(dtype=dtype, copy=True)

    def _require_shape(self, name: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if stored != shape:
            raise InputError(
                f"{self.folder}: {name} has shape {list(stored)}, but config.json implies {list(shape)}. "
                "Check that they belong together."
            )

    def _stored_name(self, name: str) -> str:
        # A checkpoint saved from the base model, as GPT-2's is, lacks the prefix.
        return name if name in self.headers else name.removeprefix(self._base_prefix)


def stored_views(path: Path) -> dict[str, View]:
    try:
        headers = _headers(path)
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({summarize(error)[:120]}). Download it again."
        ) from None
    return {name: View(header, functools.partial(_mapped, path, name)) for name, header in headers.items()}


def _mapped(path: Path, name: str, index: tuple[int, ...]) -> torch.Tensor:
    from safetensors import safe_open

    if path.suffix != ".safetensors":
        return _unpickle(path, path.stat().st_mtime_ns)[name][index]
    with safe_open(path, "pt") as tensors:
        return tensors.get_tensor(name)[index]


def _headers(path: Path) -> dict[str, Header]:
    from safetensors import safe_open

    if path.suffix != ".safetensors":
        loaded = _unpickle(path, path.stat().st_mtime_ns)
        types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in loaded.items()}
        return {
            name: Header(tuple(loaded[name].shape), _TORCH_TYPES.get(kind, kind))
            for name, kind in types.items()
        }
    with safe_open(path, "np") as tensors:
        names = tensors.keys()
        slices = {name: tensors.get_slice(name) for name in names}
        return {name: Header(tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}


@functools.lru_cache(maxsize=1)
def _unpickle(path: Path, _changed: int) -> dict[str, Any]:
    import zipfile

    import torch

    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

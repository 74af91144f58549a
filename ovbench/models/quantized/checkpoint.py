"""A checkpoint whose linear layers may be quantized. It reads like a float one, and also gives the
integers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ovbench.models.checkpoint import Checkpoint
from ovbench.models.quantized import awq, compressed_tensors, gptq
from ovbench.models.quantized.integers import Format, Headers, Integers, Layer, Read, misshapen
from ovbench.models.quantized.settings import FROM_TENSORS, Settings, unreadable
from ovbench.system.errors import InputError

if TYPE_CHECKING:
    import torch

_FORMATS: dict[str, Format] = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}
_FOREIGN_MARKS = {
    "B": "Marlin", "meta": "Marlin", "q_invperm": "EXL2", "absmax": "bitsandbytes", "SCB": "bitsandbytes",
    "zeros": "GPTQ from before 2023, with float zero points", "weight_global_scale": "NVFP4",
    "weight_scale_2": "NVFP4",
}  # fmt: skip


def describe_layers(headers: Headers, settings: Settings, name: str) -> dict[str, Layer]:
    """From the headers alone. It completes `settings`, and is empty for a float checkpoint."""
    marked: dict[str, str] = {}
    for layer, _, part in (tensor.rpartition(".") for tensor in headers):
        if part in _FOREIGN_MARKS:
            raise unreadable(name, _FOREIGN_MARKS[part])
        if part == "qweight":
            shapes = [headers.get(f"{layer}.{suffix}") for suffix in ("qweight", "scales")]
            is_like_gptq = all(shapes) and len({header.shape[-1:] for header in shapes if header}) == 1
            fits_awq = f"{layer}.qzeros" in headers and all(shapes) and awq.version_of(layer, headers)
            is_awq = fits_awq and (not is_like_gptq or settings.values.get("quant_method") == "awq")
            marked[layer] = "awq" if is_awq else "gptq"
        elif part in compressed_tensors.MARKS:
            marked[layer] = "compressed-tensors"
    if not marked and settings.values.get("quant_method") in ("gptq", "awq"):
        raise settings.contradiction("quant_method", "no layer is quantized")
    layers = {}
    for layer, method in marked.items():
        settings.confirm("quant_method", method, layer)
        try:
            layers[layer] = _FORMATS[method].describe(layer, headers, settings)
        except (ValueError, IndexError, KeyError, ZeroDivisionError):
            raise misshapen(layer, method) from None
    return layers


class QuantizedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, settings: Settings, base_prefix: str = "") -> None:
        super().__init__(folder, base_prefix, settings.fp8_block)
        self.settings = settings
        self.layers = describe_layers(self.headers, settings, str(folder))
        for name, layer in self.layers.items():
            if self._format is compressed_tensors:
                layer = self.layers[name] = compressed_tensors.exact(layer, *self._access(name), settings)
            self._format.verify(layer, *self._access(name), settings)
        if settings.values.get("quant_method") == "gptq" and self.layers:
            settings.learn("desc_act", False, FROM_TENSORS)

    def has(self, name: str) -> bool:
        return super().has(name) or self._layer(name.removesuffix(".weight")) is not None

    def require_matrix(self, layer: str, outputs: int, inputs: int, transposed: bool) -> None:
        found = self._layer(layer)
        if found is None:
            return super().require_matrix(layer, outputs, inputs, transposed)
        self._require_shape(layer, (found.outputs, found.inputs), (outputs, inputs))

    def require_no_bias(self, layer: str) -> None:
        """Old packers add a bias of zeros to every layer. Any other would be lost."""
        if super().has(f"{layer}.bias") and self.read(f"{layer}.bias").any():
            raise InputError(
                f"{self.folder}: {layer} has a bias, which config.json does not allow for. "
                "Check that they belong together."
            )

    def read_matrix(self, layer: str, transposed: bool) -> torch.Tensor:
        import torch

        loaded = self._load(layer)
        if loaded is None:
            return super().read_matrix(layer, transposed)
        return torch.from_numpy(
            np.ascontiguousarray(loaded.dequantized() if isinstance(loaded, Integers) else loaded)
        )

    def matrix_type(self, layer: str) -> str:
        found = self._layer(layer)
        return self.headers[f"{found.name}.compressed"].dtype if found else super().matrix_type(layer)

    def integers(self, layer: str) -> Integers | None:
        found = self._layer(layer)
        loaded = self._load(layer) if found and found.bits else None
        return loaded if isinstance(loaded, Integers) else None

    @property
    def _format(self) -> Format:
        return _FORMATS[self.settings.values["quant_method"]]

    def _layer(self, name: str) -> Layer | None:
        return self.layers.get(name) or self.layers.get(name.removeprefix(self._base_prefix))

    def _load(self, name: str) -> Integers | np.ndarray | None:
        layer = self._layer(name)
        if layer is None:
            return None
        loaded = self._format.load(layer, *self._access(layer.name), self.settings)
        if not isinstance(loaded, Integers):
            return loaded
        if not np.isfinite(loaded.scales).all():
            raise InputError(f"{self.folder}: the scales of {name} are not finite. Use an intact checkpoint.")
        return dataclasses.replace(loaded, factors=self._activation_factors(layer))

    def _activation_factors(self, layer: Layer) -> np.ndarray | None:
        """Where AWQ could not fold its scales into the layer before, it divides the activation function's
        output."""
        parent = layer.name.rpartition(".")[0]
        for function in ("act", "gelu_impl", "activation_fn", "act_fn"):
            header = self.headers.get(f"{parent}.{function}.scales")
            if header and header.shape == (layer.inputs,):
                return 1 / self.read(f"{parent}.{function}.scales").numpy()
        return None

    def _access(self, layer: str) -> tuple[Callable[[str], bool], Read]:
        @functools.cache
        def read(part: str) -> np.ndarray:
            if f"{layer}.{part}" not in self.headers:
                raise InputError(
                    f"{self.folder} lacks the tensor {layer}.{part}. Check that all its files are there."
                )
            tensor = self.raw(f"{layer}.{part}")
            return (tensor.float() if self.headers[f"{layer}.{part}"].dtype == "BF16" else tensor).numpy()

        return lambda part: f"{layer}.{part}" in self.headers, read

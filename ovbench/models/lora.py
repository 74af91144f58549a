"""A checkpoint with a LoRA adapter, which is merged into each matrix when that is read."""

import math
import re
from pathlib import Path

import torch

from ovbench.models.adapters import ADAPTER_CONFIG, ADAPTER_LINK, adapter_weights
from ovbench.models.checkpoint import stored_views
from ovbench.models.quantized.checkpoint import QuantizedCheckpoint
from ovbench.models.quantized.integers import Integers
from ovbench.models.quantized.settings import Settings
from ovbench.models.text_model import is_of_the_text_model
from ovbench.models.views import View, own_name
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object

_PART = re.compile(
    r"(.*?)\.(?:lora_(?:embedding_)?(A|B)|lora_(magnitude)_vector|token_adapter\.trainable_(tokens)_delta)(?:\.weight)?"
)


class AdaptedCheckpoint(QuantizedCheckpoint):
    def __init__(
        self, folder: Path, settings: Settings, base_prefix: str, ends: tuple[str, str], *, ties_head: bool
    ) -> None:
        """`ends` are the names of the embedding and the head."""
        super().__init__(folder, settings, base_prefix)
        self._adapter = (folder / ADAPTER_LINK).resolve()
        self._lora, self._embedding = read_json_object(self._adapter / ADAPTER_CONFIG), ends[0]
        self._updates: dict[str, dict[str, View]] = {}
        self._alphas: dict[str, float] = {}
        saved = {}
        for stored, view in stored_views(adapter_weights(self._adapter)).items():
            name = re.sub(
                r"^base_model\.model\.|\.((token_adapter\.)?base_layer|modules_to_save)", "", stored
            )
            if ".original_module." in name:
                continue
            if not (part := _PART.fullmatch(name)):
                saved[own_name(name)] = view
                continue
            layer = own_name(f"{part[1]}.weight").removesuffix(".weight")
            self._updates.setdefault(layer, {})[next(filter(None, part.groups()[1:]))] = view
            self._alphas[layer] = self._alpha_of(part[1])
        if ties_head:
            self._follow_tie(*ends, saved)
        is_multimodal = any("language_model." in name for name in self._files)
        for name in (*saved, *(f"{layer}.weight" for layer in self._updates)):
            if not self.has(name) and (is_of_the_text_model(name) or not is_multimodal):
                raise self._misfit(f"changes {name}, which its base does not have")
        for name, view in saved.items():
            self.layers.pop(name.removesuffix(".weight"), None)
            self._put(name, view)
        self.changed = sorted(filter(self.has, {*saved, *(f"{layer}.weight" for layer in self._updates)}))

    def read_matrix(self, layer: str, transposed: bool) -> torch.Tensor:
        matrix = super().read_matrix(layer, transposed)
        parts = {part: view.read(()).float() for part, view in self._updates.get(layer, {}).items()}
        if "tokens" in parts:
            given = self._lora["trainable_token_indices"]
            rows = given if isinstance(given, list) else next(iter(given.values()))
            matrix[rows] = parts.pop("tokens")
        if not parts:
            return matrix
        oriented = matrix.t() if layer == self._embedding else matrix  # Outputs by inputs.
        if not parts.keys() >= {"A", "B"} or oriented.shape != (len(parts["B"]), parts["A"].shape[1]):
            raise self._misfit(f"does not fit the shape of {layer}")
        rank = len(parts["A"])
        scale = self._alphas[layer] / (math.sqrt(rank) if self._lora.get("use_rslora") else rank)
        oriented.addmm_(parts["B"], parts["A"], alpha=scale)
        if "magnitude" in parts:  # DoRA gives each output its own length.
            oriented *= (parts["magnitude"].flatten() / oriented.norm(dim=1))[:, None]
        if not matrix.isfinite().all():
            raise self._misfit(f"gives {layer} NaN or infinite values")
        return matrix

    def integers(self, layer: str) -> Integers | None:
        return None if layer in self._updates else super().integers(layer)

    def matrix_type(self, layer: str) -> str:
        return "F32" if layer in self._updates else super().matrix_type(layer)

    def _alpha_of(self, layer: str) -> float:
        patterns = self._lora.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
        return float(next(matching, self._lora.get("lora_alpha", 8)))

    def _follow_tie(self, embedding: str, head: str, saved: dict[str, View]) -> None:
        """A change to one of the two leaves the other as it was, unless the adapter keeps them tied."""
        table, output = f"{embedding}.weight", f"{head}.weight"
        if not ({embedding, head} & self._updates.keys() or {table, output} & saved.keys()):
            return
        if not self.has(output):
            self._put(output, self._views[self._stored_name(table)])
        parts = self._updates.get(embedding, {})
        if table in saved and (parts or self._lora.get("ensure_weight_tying")):
            saved.setdefault(output, saved[table])
        if "tokens" in parts:
            self._updates.setdefault(head, parts)

    def _put(self, name: str, view: View) -> None:
        self._views[name], self.headers[name] = view, view.header

    def _misfit(self, how: str) -> InputError:
        return InputError(f"The adapter in {self._adapter} {how}. Check its base_model_name_or_path.")

"""`--synthetic`, `--revision` and `--set model.layers=N`: which model is meant, whatever the recipe."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ovbench.models.config import layer_count_key
from ovbench.models.source import Source, resolve_source
from ovbench.system.errors import InputError


@dataclass(frozen=True)
class SourceOverrides:
    synthetic: bool = False
    layers: int | None = None
    revision: str | None = None

    def __bool__(self) -> bool:
        return self.synthetic or self.layers is not None or self.revision is not None

    def resolve(self, reference: str, models: Path) -> Source:
        return self.apply(resolve_source(reference, models, synthetic=self.synthetic, revision=self.revision))

    def apply(self, source: Source) -> Source:
        source = dataclasses.replace(source, synthetic=source.synthetic or self.synthetic)
        if self.layers is None:
            return source
        key = layer_count_key(source.config)
        if key is None:
            raise InputError(f"The config of {source.name} gives no number of layers, so it cannot be cut.")
        if self.layers > source.config[key]:
            raise InputError(
                f"--set model.layers={self.layers}: {source.name} has only {source.config[key]}."
            )
        if self.layers == source.config[key]:
            return source
        config = source.config | {key: self.layers}
        if config.get("layer_types"):
            config["layer_types"] = source.config["layer_types"][: self.layers]
        if changes := source.config.get("per_layer_config"):
            config["per_layer_config"] = {at: changes[at] for at in changes if int(at) < self.layers}
        if shared := config.get("num_kv_shared_layers"):  # Those are the last ones.
            config["num_kv_shared_layers"] = max(0, shared - source.config[key] + self.layers)
        name = f"{source.name.removesuffix(f'-{source.layers}layers')}-{self.layers}layers"
        return dataclasses.replace(source, name=name, config=config, layers=self.layers)


def layers_in(overrides: Mapping[str, str]) -> int | None:
    for key, value in overrides.items():
        if key.startswith("model.") and key != "model.layers":
            raise InputError(f"--set {key}={value}: unknown key. Did you mean 'model.layers'?")
        if key == "model.layers" and (not value.isdecimal() or int(value) < 1):
            raise InputError(f"--set {key}={value}: give a whole number of layers, 1 or more.")
    return int(overrides.get("model.layers", 0)) or None

"""What a checkpoint's files say of its quantization, and which file says it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object

CONFIG_KEYS = ("quantization_config", "compression_config")
FROM_TENSORS = "the tensors"
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "checkpoint_format": "format",
}
_MUST_AGREE = ("bits", "group_size", "desc_act", "sym", "format", "version")
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
# Each changes what the stored weights mean, and needs work at run time that a plain graph does not do.
_UNAPPLIED = {
    "rotation": "a rotation",
    "transform_config": "transforms",
    "adapter": "an adapter",
    "hadamard_config": "a rotation",
    "rotation_config": "a rotation",
}
_OTHER_LAYOUTS = ("marlin", "marlin-24", "bitblas", "gemv_fast", "llm-awq", "exl2")


@dataclass
class Settings:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def learn(self, key: str, value: Any, origin: str) -> None:
        """The first origin wins."""
        if key not in self.values:
            self.values[key], self.origins[key] = value, origin

    def confirm(self, key: str, found: Any, layer: str) -> None:
        """Take a setting from the tensors, which must not contradict the files."""
        self.learn(key, found, FROM_TENSORS)
        if self.values[key] != found and self.origins[key] != FROM_TENSORS and not self.varies:
            raise self.contradiction(key, f"{layer} has {key} {found}")

    @property
    def varies(self) -> bool:
        """Whether some layers have settings of their own, which their tensors then tell."""
        return bool(self.values.get("dynamic") or self.values.get("extra_config"))

    def of_layer(self, layer: str, key: str) -> Any:
        """GPTQModel's `dynamic` and AutoRound's `extra_config` give some layers other values."""
        rules = self.values.get("dynamic") or {}
        matching = (value for rule, value in rules.items() if re.match(rule.removeprefix("+:"), layer))
        of_layer = (self.values.get("extra_config") or {}).get(layer) or next(matching, None) or {}
        return of_layer.get(key, self.values.get(key))

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        groups = (self.values.get("config_groups") or {}).values()
        sizes = [self.values.get("weight_block_size")]
        sizes += [
            (group.get("weights") or {}).get("block_structure") for group in groups if isinstance(group, dict)
        ]
        return next(((size[0], size[1]) for size in sizes if isinstance(size, list) and len(size) == 2), None)

    def contradiction(self, key: str, evidence: str) -> InputError:
        return InputError(
            f"{self.origins[key]} says {key} is {self.values[key]}, but {evidence}. "
            "Check that the config and the weights belong together, or correct that setting."
        )


def read_settings(folder: Path | None, config: dict[str, Any], name: str) -> Settings:
    """Empty for a checkpoint that declares nothing. Refuses the layouts that have no reader."""
    sources = [("config.json", config[key]) for key in CONFIG_KEYS if isinstance(config.get(key), dict)]
    sources += [
        (file, read_json_object(folder / file)) for file in _OWN_FILES if folder and (folder / file).exists()
    ]
    settings = Settings()
    for origin, given in sources:
        for key, value in given.items():
            key, value = _ALIASES.get(key, key), value.lower() if isinstance(value, str) else value
            if key in ("bits", "group_size") and str(value).lstrip("-").isdecimal():
                value = int(value)
            if value is not None:
                settings.learn(key, value, origin)
                if key in _MUST_AGREE and settings.values[key] != value:
                    raise settings.contradiction(key, f"{origin} says {value}")
    for origin, _ in sources:
        if origin in _OWN_FILES:
            settings.learn("quant_method", _OWN_FILES[origin], origin)
    _read_auto_round(settings, name)
    _refuse_others(settings.values, name)
    return settings


def unreadable(name: str, layout: str) -> InputError:
    return InputError(
        f"{name} is quantized as {layout}, which ovbench cannot read. "
        "Use its float checkpoint, or a plain GPTQ, AWQ, AutoRound, compressed-tensors or FP8 one."
    )


def _read_auto_round(settings: Settings, name: str) -> None:
    """It packs as GPTQ or as AWQ does."""
    values = settings.values
    if values.get("quant_method") not in ("auto-round", "auto_round", "intel/auto-round"):
        return
    packing = str(values.get("packing_format") or values.get("backend") or "gptq")
    if not str(values.get("data_type", "int")).startswith("int") or not re.search(
        "gptq|awq|^auto.round$", packing
    ):
        raise unreadable(name, f"AutoRound's {packing} with {values.get('data_type', 'int')} weights")
    values["quant_method"] = "awq" if "awq" in packing else "gptq"
    if values["quant_method"] == "gptq":  # Only its own packing stores the zero points as they are.
        settings.learn("format", "gptq" if "gptq" in packing else "gptq_v2", settings.origins["quant_method"])


def _refuse_others(values: dict[str, Any], name: str) -> None:
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        raise unreadable(name, "bitsandbytes")
    if values.get("is_marlin_format"):
        raise unreadable(name, "Marlin")
    if values.get("quant_method", "gptq") not in _METHODS:
        raise unreadable(name, str(values["quant_method"]))
    for key in ("format", "version", "backend"):
        if values.get(key) in _OTHER_LAYOUTS and (key != "backend" or values[key] == "llm-awq"):
            raise unreadable(name, str(values[key]).capitalize())
    for key, what in _UNAPPLIED.items():
        if values.get(key):
            raise unreadable(name, f"{values.get('quant_method', 'gptq')} with {what} ({key})")

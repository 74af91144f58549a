"""The recipe schema, and recipes by name or path with `--set` applied."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ovbench.errors import InputError, suggest
from ovbench.files import builtin_folder
from ovbench.sources.yaml_files import Document, Strict

_SUFFIXES = (".yaml", ".yml")
_N_OF_M = re.compile(r"(\d+):(\d+)")


def _percent_as_fraction(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        return float(value[:-1]) / 100
    return value


Fraction = Annotated[float, BeforeValidator(_percent_as_fraction)]


class Calibration(Strict):
    samples: int = Field(default=32, ge=1)
    length: int = Field(default=512, ge=2)
    seed: int = Field(default=0, ge=0)


class Prune(Strict):
    method: Literal["admm", "sparsegpt", "wanda", "magnitude"] = "admm"
    pattern: str = "windowed"
    sparsity: Fraction = Field(gt=0, lt=1)
    by_influence: bool = False
    by_role: bool = False
    damping: Fraction = Field(default=0.1, gt=0)

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        return _parse_n_of_m(self.pattern)

    @field_validator("pattern")
    @classmethod
    def _known_pattern(cls, pattern: str) -> str:
        if pattern not in ("windowed", "unstructured") and not _parse_n_of_m(pattern):
            raise ValueError("must be windowed, unstructured, or N:M with 0 < N < M, such as 2:4")
        return pattern

    @model_validator(mode="before")
    @classmethod
    def _sparsity_from_pattern(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("sparsity") is None:
            n_of_m = _parse_n_of_m(str(values.get("pattern")))
            if n_of_m:
                return values | {"sparsity": 1 - n_of_m[0] / n_of_m[1]}
        return values

    @model_validator(mode="before")
    @classmethod
    def _damping_from_method(cls, values: Any) -> Any:
        is_sparsegpt = isinstance(values, dict) and values.get("method") == "sparsegpt"
        return {"damping": 0.01} | values if is_sparsegpt else values

    @model_validator(mode="after")
    def _sparsity_fits_pattern(self) -> Self:
        if self.n_of_m and abs(self.sparsity - (1 - self.n_of_m[0] / self.n_of_m[1])) > 1e-9:
            raise ValueError(
                f"the pattern {self.pattern} cannot give sparsity {self.sparsity}; leave the sparsity out"
            )
        return self


class Recover(Strict):
    epochs: int = Field(default=1, ge=0)
    learning_rate: float = Field(default=0.04, gt=0)


class Distill(Strict):
    minutes: float = Field(default=60, gt=0)
    steps: int | None = Field(default=None, ge=1)
    learning_rate: float = Field(default=0.003, gt=0)
    feature_weight: float = Field(default=1, ge=0)


class Quantize(Strict):
    scheme: Literal["w8a8", "w8a8-dynamic", "fp16", "bf16", "int8", "int4", "nf4", "keep"] = "w8a8"
    smooth_alpha: Fraction = Field(default=0.5, ge=0, le=1)
    overflow_fix: bool = True
    max_activation_error: Fraction = Field(default=0.015, ge=0)
    group_size: int = Field(default=64, ge=2, multiple_of=2)
    symmetric: bool = False
    awq: bool = False
    scale_estimation: bool = False
    gptq: bool = False
    int8_activations: bool = False
    int8_ends: bool = False

    @property
    def has_int8_inputs(self) -> bool:
        return self.scheme.startswith("w8a8")

    @property
    def is_4bit(self) -> bool:
        return self.scheme in ("int4", "nf4")

    @property
    def needs_text(self) -> bool:
        return self.has_int8_inputs or (self.is_4bit and (self.awq or self.scale_estimation or self.gptq))

    def settings(self) -> dict[str, Any]:
        """The keys that this scheme reads."""
        keys = {"scheme", "overflow_fix"} if self.scheme == "int8" else {"scheme"}
        if self.has_int8_inputs:
            keys |= {"smooth_alpha", "overflow_fix", "max_activation_error"}
        if self.scheme == "keep":
            keys |= {"int8_activations", "int8_ends"}
        if self.is_4bit:
            keys |= {"group_size", "symmetric", "awq", "scale_estimation", "gptq"}
        return self.model_dump(include=keys)


class Runtime(Strict):
    sparse_decompression_rate: Fraction | None = Field(default=None, gt=0, le=1)


class Recipe(Strict):
    description: str | None = None
    model: str | None = None
    calibration: Calibration = Calibration()
    prune: Prune | None = None
    recover: Recover | None = None
    distill: Distill | None = None
    quantize: Quantize | None = None
    runtime: Runtime | None = None

    @property
    def needs_text(self) -> bool:
        prunes_on_text = self.prune and (self.prune.method != "magnitude" or self.prune.by_influence)
        return bool(
            prunes_on_text or self.recover or self.distill or (self.quantize and self.quantize.needs_text)
        )

    def settings(self) -> dict[str, Any]:
        """Everything that shapes the variant, and nothing else: the fingerprint covers this."""
        unused = {"description", "model"} if self.needs_text else {"description", "model", "calibration"}
        settings = self.model_dump(exclude=unused, exclude_none=True)
        return settings | {"quantize": self.quantize.settings()} if self.quantize else settings

    def stored_bytes(self, block_weights: int, embedding_weights: int, ties_head: bool) -> int:
        scheme = self.quantize.scheme if self.quantize else "fp32"
        width = {"fp32": 4, "fp16": 2, "bf16": 2, "keep": 2}.get(scheme, 1)
        block_width = (
            0.5 + 2.5 / self.quantize.group_size if self.quantize and self.quantize.is_4bit else width
        )
        # A tied head gets weights of its own when its activations are int8.
        ends = 2 if scheme == "w8a8" or not ties_head else 1
        return int(block_weights * block_width) + ends * embedding_weights * width

    @field_validator("recover", "distill")
    @classmethod
    def _follows_pruning(
        cls, section: Recover | Distill | None, known: ValidationInfo
    ) -> Recover | Distill | None:
        if isinstance(section, Recover) and section.epochs == 0:
            return None
        if section and "prune" in known.data and not known.data["prune"]:
            raise ValueError("this mends a pruned model, so it needs a prune section")
        return section

    @field_validator("quantize")
    @classmethod
    def _keeps_zeros(cls, settings: Quantize | None, known: ValidationInfo) -> Quantize | None:
        if settings and settings.scheme == "keep" and known.data.get("prune"):
            raise ValueError("keep changes no weight, so it cannot follow pruning; use another scheme")
        if settings and settings.is_4bit and known.data.get("prune"):
            if settings.gptq:
                raise ValueError("GPTQ would fill the pruned weights in again; set gptq to false")
            if settings.scheme == "nf4" or not settings.symmetric:
                raise ValueError(
                    "this would not store pruned weights as zeros; use int4 with symmetric: true"
                )
        return settings


@dataclass(frozen=True)
class NamedRecipe:
    name: str
    recipe: Recipe


def available_recipes() -> dict[str, Path]:
    """Built-in recipes, and those in ./recipes, which win."""
    folders = (builtin_folder("recipes"), Path("recipes"))
    found = {path.stem: path for folder in folders for path in folder.glob("*") if path.suffix in _SUFFIXES}
    return dict(sorted(found.items()))


def recipe_name(reference: str) -> str:
    """The name of the variant that a recipe makes."""
    path = Path(reference)
    return path.stem if path.suffix in _SUFFIXES else path.name


def split_hybrid(name: str, built: Collection[str] = ()) -> tuple[str, ...]:
    """`A_B` as its prefill and decode variants, unless something has that very name. Else the name alone."""
    known = {*available_recipes(), *built}
    cuts = (
        (name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "_" and name not in known
    )
    return next((parts for parts in cuts if set(parts) <= known), (name,))


def load_recipes(references: Sequence[str], overrides: Sequence[str] = ()) -> list[NamedRecipe]:
    documents: dict[str, Document] = {}
    for reference in dict.fromkeys(references):
        name = recipe_name(reference)
        if name in documents:
            raise InputError(f"Two recipes are named '{name}', and would share a folder. Rename one.")
        documents[name] = Document.read(_find(reference))
    _apply(overrides, list(documents.values()))
    return [NamedRecipe(name, document.validate(Recipe)) for name, document in documents.items()]


def _find(reference: str) -> Path:
    known = available_recipes()
    if reference in known:
        return known[reference]
    if Path(reference).is_file() or Path(reference).suffix in _SUFFIXES:
        return Path(reference)
    raise InputError(f"Unknown recipe '{reference}'. {suggest(reference, known)}")


def _apply(overrides: Sequence[str], documents: list[Document]) -> None:
    settings = {}
    for override in overrides:
        key, equals, value = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise InputError(f"--set {override}: write KEY=VALUE, such as calibration.samples=8.")
        settings[key] = value
    if _parse_n_of_m(settings.get("prune.pattern", "")):
        settings.setdefault("prune.sparsity", "null")
    # `prune.sparsity` is meant for the recipes that prune, not for the fp32 baseline built with them.
    receivers = {
        key: [
            document for document in documents if key == "calibration" or document.values.get(key) is not None
        ]
        or documents
        for key in (dotted.partition(".")[0] for dotted in settings)
    }
    for key, value in settings.items():
        for document in receivers[key.partition(".")[0]]:
            document.override(key, value)


def _parse_n_of_m(pattern: str) -> tuple[int, int] | None:
    match = _N_OF_M.fullmatch(pattern)
    return (int(match[1]), int(match[2])) if match and 0 < int(match[1]) < int(match[2]) else None

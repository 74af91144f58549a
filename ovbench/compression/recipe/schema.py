"""The sections and keys of a recipe."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from ovbench.compression.schemes import any_scheme, read_scheme
from ovbench.compression.schemes.base import Scheme
from ovbench.system.settings import MOST_SEQUENCES, Length
from ovbench.system.yaml_files import Fraction, KeysOf, Strict

_N_OF_M = re.compile(r"(\d+):(\d+)")


class Calibration(Strict):
    samples: int = Field(default=32, ge=1, le=MOST_SEQUENCES)
    fewest_samples: int | None = Field(default=None, ge=1, exclude=True)  # It only decides `samples`.
    length: Length = 512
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
        return parse_n_of_m(self.pattern)

    @field_validator("pattern")
    @classmethod
    def _known_pattern(cls, pattern: str) -> str:
        if pattern.lower() not in ("windowed", "unstructured") and not parse_n_of_m(pattern):
            raise ValueError("must be windowed, unstructured, or N:M with 0 < N < M, such as 2:4")
        return pattern.lower()

    @model_validator(mode="before")
    @classmethod
    def _sparsity_from_pattern(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("sparsity") is None:
            n_of_m = parse_n_of_m(str(values.get("pattern")))
            if n_of_m:
                return values | {"sparsity": 1 - n_of_m[0] / n_of_m[1]}
        return values

    @model_validator(mode="before")
    @classmethod
    def _damping_from_method(cls, values: Any) -> Any:
        is_sparsegpt = isinstance(values, dict) and str(values.get("method")).lower() == "sparsegpt"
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


class Runtime(Strict):
    sparse_decompression_rate: Fraction | None = Field(default=None, gt=0, le=1)
    kernel: Literal["packed", "sparse"] | None = None


class Recipe(Strict):
    description: str | None = None
    model: str | None = None
    calibration: Calibration = Calibration()
    prune: Prune | None = None
    recover: Recover | None = None
    distill: Distill | None = None
    quantize: Annotated[SerializeAsAny[Scheme] | None, BeforeValidator(read_scheme), KeysOf(any_scheme)] = (
        None
    )
    runtime: Runtime | None = None

    @property
    def scheme(self) -> Scheme:
        return self.quantize or Scheme()

    @property
    def needs_text(self) -> bool:
        prunes_on_text = self.prune and (self.prune.method != "magnitude" or self.prune.by_influence)
        return bool(prunes_on_text or self.recover or self.distill or self.scheme.needs_text)

    def settings(self) -> dict[str, Any]:
        """Everything that shapes the variant, and nothing else: the fingerprint covers this."""
        unused = {"description", "model"} if self.needs_text else {"description", "model", "calibration"}
        return self.model_dump(exclude=unused, exclude_none=True)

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
    def _keeps_zeros(cls, scheme: Scheme | None, known: ValidationInfo) -> Scheme | None:
        if scheme and known.data.get("prune"):
            scheme.require_keeps_zeros()
        return scheme


def parse_n_of_m(pattern: str) -> tuple[int, int] | None:
    match = _N_OF_M.fullmatch(pattern)
    return (int(match[1]), int(match[2])) if match and 0 < int(match[1]) < int(match[2]) else None

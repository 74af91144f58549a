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
    samples: int = Field(
        default=32,
        ge=1,
        le=MOST_SEQUENCES,
        description="The number of windows of calibration text. They do not overlap.",
    )
    fewest_samples: int | None = Field(
        default=None,
        ge=1,
        exclude=True,
        description="With this, a model of over 200 million weights gets fewer samples in proportion, but"
        " at least so many. Setting samples by --set turns it off.",
    )
    length: Length = Field(default=512, description="The tokens of a window. It is cut to the model's limit.")
    seed: int = Field(default=0, ge=0, description="The seed that picks the windows.")


class Prune(Strict):
    method: Literal["admm", "sparsegpt", "wanda", "magnitude"] = Field(
        default="admm", description="admm, sparsegpt, wanda or magnitude."
    )
    pattern: str = Field(
        default="windowed",
        description="windowed, unstructured, or N:M such as 2:4, which keeps N of every M inputs.",
    )
    sparsity: Fraction = Field(
        gt=0,
        lt=1,
        description="The share of zeros in the blocks' linear weights, as 0.7 or 70%. N:M implies it.",
    )
    by_influence: bool = Field(
        default=False, description="Give fewer zeros to the blocks that change the hidden state more."
    )
    by_role: bool = Field(
        default=False, description="Give fewer zeros to v_proj, k_proj and up_proj, and more to q_proj."
    )
    damping: Fraction = Field(
        default=0.1,
        gt=0,
        description="What is added to the Hessian's diagonal, as a share of it. For sparsegpt it is 0.01 "
        "of its mean.",
    )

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
    epochs: int = Field(
        default=1,
        ge=0,
        description="The passes over the windows that refit each pruned block. 0 turns that off.",
    )
    learning_rate: float = Field(default=0.04, gt=0, description="As a share of a matrix's mean weight.")


class Distill(Strict):
    minutes: float = Field(
        default=60, gt=0, description="How long the whole model is trained against its source."
    )
    steps: int | None = Field(
        default=None, ge=1, description="It also ends after so many steps. Only this limit repeats exactly."
    )
    learning_rate: float = Field(default=0.003, gt=0, description="As a share of a matrix's mean weight.")
    feature_weight: float = Field(
        default=1,
        ge=0,
        description="The weight of the blocks' outputs in the loss, against that of the logits.",
    )


class Runtime(Strict):
    sparse_decompression_rate: Fraction | None = Field(
        default=None, gt=0, le=1, description="OpenVINO's CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE."
    )
    kernel: Literal["packed", "sparse"] | None = Field(
        default=None,
        description="packed or sparse. The variant is then measured on that kernel too, without --kernel.",
    )


class Recipe(Strict):
    description: str | None = Field(default=None, description="What `ovbench list` shows.")
    model: str | None = Field(default=None, description="The source, when the command names none.")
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

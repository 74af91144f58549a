"""The options of `run` and `eval`, checked once for the command line and the Python API."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from ovbench.errors import InputError, suggest

Engine = Literal["benchmark_app", "openvino", "torch"]
Attention = Literal["eager", "sdpa", "flash_attention_2"]
TorchMode = Literal["dynamic", "static", "compiled"]
Workload = Literal["step", "generate"]
Kernel = Literal["stock", "sparse"]
Device = Literal["cpu", "cuda"]
Hint = Literal["latency", "throughput"]
Int8Form = Literal["matmul", "convolution"]
Precision = Literal["f32", "f16", "bf16"]
CacheType = Literal["f32", "f16", "bf16", "u8", "u4"]

FLOAT_NAMES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}  # Of the variants in each precision.
_TYPE_ALIASES = {"fp32": "f32", "fp16": "f16", "int8": "u8", "int4": "u4"}


def as_list(value: Any) -> list[Any]:
    """One value, several, or comma-separated text, without repeats. A path that exists is never split."""
    given = [] if value is None else value if isinstance(value, list | tuple) else [value]
    parts: list[Any] = []
    for item in given:
        splits = isinstance(item, str) and not (item and Path(item[:255]).exists())
        parts += [part.strip() for part in item.split(",") if part.strip()] if splits else [item]
    return list(dict.fromkeys(parts))


def as_overrides(given: Mapping[str, Any] | Sequence[str]) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={'null' if value is None else value}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given)


def percent_flag(flag: str, given: object) -> float:
    """5 and 5% are both 0.05."""
    number = str(given).strip().removesuffix("%").strip()
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", number):
        raise InputError(f"{flag} {given}: give a percentage, such as 5%.")
    return float(number) / 100


def _increase(given: object) -> float:
    return percent_flag("--max-perplexity-increase", given)


def _interval_width(given: object) -> float:
    if str(given).startswith(("f", "bf")):
        raise InputError(
            f"--precision is the width of an interval. Did you mean --inference-precision {given}?"
        )
    share = percent_flag("--precision", given)
    return share * 100 if share < 0.01 and "%" not in str(given) else share  # A bare 0.02 is a fraction.


def _keyword(value: Any) -> Any:
    return _TYPE_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


_Item = TypeVar("_Item")
Keyword = Annotated[_Item, BeforeValidator(_keyword)]
Several = Annotated[tuple[_Item, ...], BeforeValidator(as_list), Field(min_length=1)]


class EvalOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    recipe: Annotated[tuple[str | Path, ...], BeforeValidator(as_list)] = ()
    kernel: Several[Keyword[Kernel]] | None = None
    data: str | Path | None = None
    window: int | None = Field(default=None, ge=2)
    windows: PositiveInt | None = None
    results: Path = Path("results")
    out: Path = Path("models")
    calibration: str | Path | None = None
    set: tuple[str, ...] | dict[str, Any] = ()
    synthetic: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    engine: Several[Keyword[Engine]] = ("openvino",)
    device: Several[Keyword[Device]] = ("cpu",)
    dtype: Several[Keyword[Precision]] | None = None
    time_limit: float | None = Field(default=None, gt=0)
    reference: bool = True
    max_perplexity_increase: Annotated[float, BeforeValidator(_increase)] | None = None
    tasks: Annotated[tuple[str, ...], BeforeValidator(lambda given: list(map(str, as_list(given))))] = ()
    limit: float | None = Field(default=None, gt=0)
    num_fewshot: int | None = Field(default=None, ge=0)
    batch_size: str = Field(default="1", pattern=r"^(auto|[1-9][0-9]*)$")
    max_model_len: int | None = Field(default=None, ge=2)
    add_bos_token: bool = False

    shows_samples: ClassVar[bool] = True

    @property
    def scores_text(self) -> bool:
        """Tasks replace perplexity, unless that is asked for too."""
        return not self.tasks or any(
            (self.data, self.window, self.windows, self.max_perplexity_increase is not None)
        )

    @property
    def openvino_engines(self) -> list[str]:
        return [engine for engine in self.engine if engine != "torch"]

    def torch_precisions(self, device: str) -> Sequence[str]:
        """--dtype, else the float types that --recipe names, else what the device is usually given."""
        named = [precision for precision, name in FLOAT_NAMES.items() if name in self.recipe]
        return self.dtype or named or ["f16" if device == "cuda" else "f32"]

    @property
    def graph_cache(self) -> Path:
        return self.results / "graphs"


class RunOptions(EvalOptions):
    engine: Several[Keyword[Engine]] = ("benchmark_app",)
    workload: Several[Keyword[Workload]] = ("step", "generate")
    context: Several[Annotated[int, Field(ge=2)]] = (512,)
    new_tokens: Several[Annotated[int, Field(ge=2)]] = (32,)
    batch: Several[PositiveInt] = (1,)
    kv_dtype: Several[Keyword[CacheType]] | None = None
    inference_precision: Keyword[Precision] | None = None
    int8_form: Keyword[Int8Form] | None = None
    threads: Several[PositiveInt] | None = None
    sockets: Several[PositiveInt] | None = None
    hint: Keyword[Hint] | None = None
    streams: Several[PositiveInt] | None = None
    attention: Several[Keyword[Attention]] | None = None
    torch_mode: Several[Keyword[TorchMode]] | None = None
    rounds: PositiveInt = 3
    precision: Annotated[float, BeforeValidator(_interval_width), Field(gt=0, lt=1)] | None = None
    time_budget: float = Field(default=600, gt=0)
    seconds: int = Field(default=2, ge=0)
    data_shape: str | None = None
    load_config: Path | None = None
    baseline: str | None = None
    eval: bool = False
    benchmark_app_args: tuple[str, ...] = ()

    shows_samples: ClassVar[bool] = False

    @property
    def scores_text(self) -> bool:
        return self.eval or self.max_perplexity_increase is not None


_Options = TypeVar("_Options", bound=EvalOptions)


def parse_options(schema: type[_Options], given: dict[str, Any]) -> _Options:
    try:
        return schema.model_validate(
            {name: value for name, value in given.items() if value not in (None, [], ())}
        )
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        raise InputError(f"Unknown option '{name}'. {suggest(name, schema.model_fields)}")
    flag = f"--{name.replace('_', '-')} {problem['input']}"
    if problem["type"] == "literal_error":
        raise InputError(
            f"{flag} is not known. "
            f"{suggest(str(problem['input']), _keywords(schema.model_fields[name].annotation))}"
        )
    raise InputError(f"{flag}: {problem['msg']}.")


def _keywords(annotation: Any) -> list[str]:
    return (
        [annotation]
        if isinstance(annotation, str)
        else [word for part in get_args(annotation) for word in _keywords(part)]
    )

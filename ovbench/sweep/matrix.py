"""The sweep file's schema, and its expansion into cases."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from ovbench import options
from ovbench.errors import InputError
from ovbench.options import Keyword
from ovbench.sources.yaml_files import Document, Key, Strict

MOST_CASES = 100_000
_OF_A_SCORE = ("model", "recipe", "kernel")

_Item = TypeVar("_Item")
Values = Annotated[
    tuple[_Item, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else options.as_list(given)),
    Field(min_length=1),
]
Rule = dict[str, tuple[Any, ...]]  # Values, by the field of Point.
Length = Annotated[int, Field(ge=2)]


class Point(NamedTuple):
    """One case. None leaves the choice to ovbench."""

    model: str
    recipe: str
    kernel: str | None = None
    engine: str = "benchmark_app"
    device: str = "cpu"
    workload: str | None = "generate"
    kv_dtype: str | None = None
    context: int | None = 512
    new_tokens: int | None = 32
    batch: int | None = 1
    threads: int | None = None
    sockets: int | None = None
    rounds: int | None = None
    evaluation: str | None = None  # Its settings as JSON, for a case that scores.


# The fields of Point that are flags of `ovbench run` by the same name.
RUN_FLAGS = tuple(name for name in Point._fields if name not in ("model", "recipe", "evaluation"))


class Axes(Strict):
    """In the order of Point's fields."""

    models: Values[str] | None = None
    recipes: Values[str] | None = None
    kernels: Values[Keyword[options.Kernel]] | None = None
    engines: Values[Keyword[options.Engine]] | None = None
    devices: Values[Keyword[options.Device]] | None = None
    workloads: Values[Keyword[options.Workload]] | None = None
    kv_dtypes: Values[Keyword[options.CacheType]] | None = None
    input_lengths: Values[Length] | None = None
    output_lengths: Values[Length] | None = None
    batch_sizes: Values[PositiveInt] | None = None
    threads: Values[PositiveInt] | None = None
    sockets: Values[PositiveInt] | None = None

    def given(self) -> Rule:
        values = zip(Point._fields, (getattr(self, name) for name in Axes.model_fields), strict=False)
        return {field: tuple(dict.fromkeys(listed)) for field, listed in values if listed}


class Scoring(Strict):
    """The flags of `ovbench eval`."""

    data: str | None = None
    window: Length | None = None
    windows: PositiveInt | None = None
    tasks: Values[str] | None = None
    limit: PositiveFloat | None = None
    num_fewshot: int | None = Field(default=None, ge=0)
    batch_size: str | None = Field(default=None, pattern=r"^(auto|[1-9][0-9]*)$")
    max_model_len: Length | None = None
    add_bos_token: bool | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.tasks and (self.data or self.window or self.windows):
            raise ValueError("an evaluation scores either a text or tasks; make two entries")
        return self


class Matrix(Axes):
    description: str | None = None
    project: str | None = None
    run: str | None = None
    include: tuple[Axes, ...] = ()
    exclude: tuple[Axes, ...] = ()
    evaluations: tuple[Scoring, ...] = ()
    timing: bool = True
    rounds: PositiveInt = 3
    seconds: int = Field(default=2, ge=0)
    time_limit: PositiveFloat = 3600
    baseline: str | None = None
    calibration: str | None = None
    synthetic: bool = False
    set: dict[str, str] = Field(default_factory=dict)
    delete_variants: bool = False
    queue: Annotated[
        dict[str, PositiveFloat],
        BeforeValidator(lambda given: {given: 0.001} if isinstance(given, str) else given),
    ] = Field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    path: Path
    settings: Matrix
    points: dict[Point, list[Rule]]  # With the rules that may exclude each, once its defaults are known.
    places: dict[str, str]  # Where each recipe is named, for errors.


def read_matrix(path: Path, overrides: Axes) -> Sweep:
    document = Document.read(path)
    matrix = document.validate(Matrix)
    base = matrix.given()
    entries: dict[Key, Axes] = {("include", index): entry for index, entry in enumerate(matrix.include)}
    if not entries or {"model", "recipe"} <= base.keys():
        entries = {(): Axes(), **entries}
    parts = {key: base | entry.given() | overrides.given() for key, entry in entries.items()}
    for key, axes in parts.items():
        for needed in ("model", "recipe"):
            if needed not in axes:
                raise InputError(f"{document.origins[key]}: the key '{needed}s' is missing. Add it.")
    require_within_limit(path, sum(_count(axes, matrix) for axes in parts.values()))
    for index, rule in enumerate(matrix.exclude):
        if not rule.given():
            raise InputError(
                f"{document.origins['exclude', index]}: this rule is empty, and would exclude everything."
            )
    places = {
        recipe: f"{document.origins.get((*key, 'recipes')) or document.origins['recipes',]}: recipes"
        for key, axes in parts.items()
        for recipe in axes["recipe"]
    }
    # An include adds its cases whatever the rules say, so it can bring a few back.
    rules = [rule.given() for rule in matrix.exclude]
    points = {point: [] if key else rules for key, axes in parts.items() for point in _expand(axes, matrix)}
    return Sweep(path, matrix, points, places)


def is_excluded(point: Point, rules: Sequence[Rule]) -> bool:
    return any(all(getattr(point, field) in values for field, values in rule.items()) for rule in rules)


def _count(axes: Rule, matrix: Matrix) -> int:
    scored = math.prod(len(axes.get(field, (None,))) for field in _OF_A_SCORE) * len(matrix.evaluations)
    return scored + matrix.timing * math.prod(map(len, axes.values()))


def _expand(axes: Rule, matrix: Matrix) -> Iterator[Point]:
    if matrix.timing:
        defaults = Point("", "", rounds=matrix.rounds)._asdict()
        yield from map(
            Point._make, itertools.product(*(axes.get(field, (value,)) for field, value in defaults.items()))
        )
    for model, recipe, kernel in itertools.product(*(axes.get(field, (None,)) for field in _OF_A_SCORE)):
        for scoring in matrix.evaluations:
            settings = scoring.model_dump_json(exclude_none=True)
            yield Point(
                model, recipe, kernel, "openvino", "cpu", None, None, None, None, None, evaluation=settings
            )


def require_within_limit(path: Path, count: int) -> None:
    if count > MOST_CASES:
        raise InputError(
            f"{path} has {count:,} cases, and the limit is {MOST_CASES:,}. Split it, or shorten its lists."
        )

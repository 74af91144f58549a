"""The sweep file. Its keys follow from the declared settings, and its entries become requests."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, create_model, model_validator

from ovbench.artifacts.llama.gguf_file import is_gguf
from ovbench.bench.request import all_settings
from ovbench.bench.scoring.settings import TaskScoring, TextScoring
from ovbench.compression.to_gguf.types import USUAL_TYPES, GgufType
from ovbench.results.schema import LLAMA_CPP
from ovbench.system.errors import InputError, require_choice
from ovbench.system.settings import as_list, declared
from ovbench.system.yaml_files import Document, Key, Strict

MOST_CASES = 100_000
SUBJECTS = ("model", "recipe", "gguf")  # The axes that say which weights run.
_SPLIT = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else as_list(given))

Axes = dict[str, tuple[Any, ...]]  # Values, by one of SUBJECTS or the name of a setting.


class SweepSettings(Strict):
    """The keys of a file that are no settings of `run`."""

    description: str | None = None
    project: str | None = None
    run: str | None = None
    timing: bool = True
    delete_variants: bool = False
    queue: Annotated[
        dict[str, PositiveFloat],
        BeforeValidator(lambda given: {given: 0.001} if isinstance(given, str) else given),
    ] = Field(default_factory=dict)


class _Evaluation(Strict):
    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.model_dump()["tasks"] and TextScoring.take(self.model_dump()).is_described:
            raise ValueError("an evaluation scores either a text or tasks; make two entries")
        return self


@dataclass(frozen=True)
class Part:
    """The cases of all combinations of its axes, but for those that a rule matches."""

    axes: Axes
    place: str  # Where its recipes are named, for errors.
    rules: list[Axes] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    path: Path
    parts: list[Part]
    settings: SweepSettings = field(default_factory=SweepSettings)
    keywords: dict[str, Any] = field(default_factory=dict)  # Of `run`, for all its cases.
    evaluations: list[str] = field(default_factory=list)  # The keywords of `eval`, as JSON.


def axis_names() -> list[str]:
    """The settings that a file lists, which are keys of the case too."""
    scoring = declared(TextScoring, TaskScoring)
    listed = {
        name: setting
        for name, setting in all_settings().items()
        if setting.flag.sweep and name not in scoring
    }
    return [name for name, values in listed.items() if values.flag.metavar.endswith(",...")]


def read_matrix(path: Path, overrides: Axes) -> Sweep:
    document = Document.read(path)
    matrix: Any = document.validate(_schema(*all_settings()))
    base = _given(matrix)
    entries: dict[Key, Axes] = {
        ("include", index): _given(extra) for index, extra in enumerate(matrix.include)
    }
    if not entries or ("model" in base and _names_weights(base)):
        entries = {(): {}, **entries}
    named = (base, *entries.values())
    rules = [
        _with_known_names(_given(rule), named, document.origins["exclude", index])
        for index, rule in enumerate(matrix.exclude)
    ]
    parts = []
    for key, entry in entries.items():
        axes = base | entry | overrides
        for needed in ["model"] if "model" not in axes else [] if _names_weights(axes) else ["recipe"]:
            raise InputError(f"{document.origins[key]}: the key '{needed}s' is missing. Add it.")
        if entry.keys() & {"recipe", "gguf"}:  # It means those weights, and not the file's too.
            axes = {
                name: values
                for name, values in axes.items()
                if name in entry or name not in ("recipe", "gguf")
            }
        if LLAMA_CPP in axes.get("engine", ()) and "gguf" not in base | entry:
            axes["gguf"] = USUAL_TYPES
        origin = document.origins.get((*key, "recipes")) or document.origins.get(("recipes",))
        # An include adds its cases whatever the rules say, so it can bring a few back.
        parts.append(Part(axes, f"{origin}: recipes", [] if key else rules))
    require_within_limit(
        path, sum(_count(part.axes, matrix.timing, len(matrix.evaluations)) for part in parts)
    )
    if {} in rules:
        origin = document.origins["exclude", rules.index({})]
        raise InputError(f"{origin}: this rule is empty, and would exclude everything.")
    of_sweep = SweepSettings(**matrix.model_dump(include=SweepSettings.model_fields.keys()))
    shared = matrix.model_dump(include=all_settings().keys() - {*axis_names(), *SUBJECTS}, exclude_none=True)
    return Sweep(
        path, parts, of_sweep, shared, [one.model_dump_json(exclude_none=True) for one in matrix.evaluations]
    )


def _names_weights(axes: Axes) -> bool:
    are_files = all(is_gguf(Path(model)) for model in axes["model"])
    return bool(axes.keys() & {"recipe", "gguf"}) or are_files or LLAMA_CPP in axes.get("engine", ())


def require_within_limit(path: Path, count: int) -> None:
    if count > MOST_CASES:
        raise InputError(
            f"{path} has {count:,} cases, and the limit is {MOST_CASES:,}. Split it, or shorten its lists."
        )


@functools.cache
def _schema(*_names: str) -> type[SweepSettings]:
    def fields(types: Mapping[str, Any]) -> dict[str, Any]:
        return {key: (annotation | None, None) for key, annotation in types.items()}

    def values(item: Any) -> Any:
        return Annotated[tuple[item, ...], _SPLIT, Field(min_length=1)]

    settings, scoring = all_settings(), declared(TextScoring, TaskScoring)
    of_subjects = dict.fromkeys(SUBJECTS, str) | {"gguf": GgufType}
    listed = {key: values(of_subjects.get(name) or settings[name].item_type) for key, name in _keys().items()}
    others = {
        name: values(value.item_type) if value.flag.metavar.endswith(",...") else value.item_type
        for name, value in settings.items()
        if value.flag.sweep and name not in axis_names()
    }
    axes = create_model("Axes", __base__=Strict, **fields(listed))
    scored = fields({name: others.pop(name) for name in scoring if name in others})
    evaluation = create_model("Evaluation", __base__=_Evaluation, **scored)
    lists: dict[str, Any] = {
        key: (tuple[entry, ...], ())  # type: ignore[valid-type]
        for key, entry in (("include", axes), ("exclude", axes), ("evaluations", evaluation))
    }
    return create_model("Matrix", __base__=SweepSettings, **fields(listed | others), **lists)


def _keys() -> dict[str, str]:
    keys = {name: all_settings()[name].flag.sweep for name in axis_names()}
    named = {key if isinstance(key, str) else name: name for name, key in keys.items()}
    return {"models": "model", "recipes": "recipe", "gguf": "gguf"} | named


def _given(entry: Strict) -> Axes:
    return {
        name: tuple(dict.fromkeys(value)) for key, name in _keys().items() if (value := getattr(entry, key))
    }


def _with_known_names(rule: Axes, listed: Sequence[Axes], place: str) -> Axes:
    """A misspelt name would exclude nothing."""
    names = {}
    for axis in rule.keys() & {"model", "recipe"}:
        known = {name for axes in listed for name in axes.get(axis, ())}
        try:
            names[axis] = tuple(require_choice(axis, name, known) for name in rule[axis])
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return rule | names


def _count(axes: Axes, timing: bool, evaluations: int) -> int:
    weights = len(axes["model"]) * max(1, len(axes.get("recipe", ())) + len(axes.get("gguf", ())))
    settings = math.prod(len(values) for name, values in axes.items() if name not in SUBJECTS)
    return weights * (len(axes.get("kernel", (None,))) * evaluations + timing * settings)

"""From a sweep file to its cases, their keys, and the groups that run together."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Artifact, Variants
from ovbench.artifacts.llama.gguf_file import GGUF_FOLDER
from ovbench.bench.plan import plan_scores, plan_timings
from ovbench.bench.planned import Planned
from ovbench.bench.request import Request, all_settings
from ovbench.bench.workloads.base import Lengths
from ovbench.bench.workloads.registry import WORKLOADS
from ovbench.compression.settings import Building
from ovbench.engines.llama_cpp.engine import CACHE_TYPES
from ovbench.results.store import file_name
from ovbench.sweeping import xft
from ovbench.sweeping.matrix import SUBJECTS, Axes, Part, Sweep, SweepSettings, axis_names, read_matrix
from ovbench.sweeping.migrations import defaults_of, keywords_of
from ovbench.sweeping.subjects import (
    Model,
    Weights,
    artifacts_of,
    describe_models,
    describe_variants,
    located,
)
from ovbench.system.errors import InputError, require_choice, suggest
from ovbench.system.files import builtin_folder, hash_json, read_text
from ovbench.system.settings import declared
from ovbench.system.yaml_files import require_small

_DEFAULTS: dict[str, Any] = {"rounds": 3, "seconds": 2, "time_limit": 3600.0}
# A journal is kept by these keys, so their order is fixed. Other settings count only when they are given.
KEY_AXES = (
    "kernel", "engine", "device", "workload", "kv_dtype", "context", "new_tokens", "batch", "threads",
    "sockets",
)  # fmt: skip
_ENGINE_AT = 2 + KEY_AXES.index("engine")  # After the model and the variant.
_SALTED = {"seconds": 2, "synthetic": False, "set": {}, "baseline": None, "calibration": None}
_CACHE_NAMES: dict[Any, str] = {theirs: ours for ours, theirs in CACHE_TYPES.items()}
_UNSALTED = ("rounds", "time_limit", "baseline")


@dataclass(frozen=True)
class Entry:
    """A case, with all that running it takes."""

    asked: tuple[Any, ...]  # What tells it from the file's other cases.
    salt: dict[str, Any]  # The file's settings that change its measurement.
    planned: Planned
    model: Model
    variants: Weights
    keywords: dict[str, Any]  # Its own: its axes and rounds, or its evaluation.

    @functools.cached_property
    def key(self) -> str:
        """The same whenever the same thing is asked for."""
        return self.key_with({})

    def key_with(self, settings: dict[str, Any], engine: str | None = None) -> str:
        asked = (
            self.asked
            if engine is None
            else (*self.asked[:_ENGINE_AT], engine, *self.asked[_ENGINE_AT + 1 :])
        )
        salt = hash_json([self.salt | settings, [part.recipe.settings() for part in self.variants.parts]])
        return hashlib.sha256(f"{asked} {salt}".encode()).hexdigest()[:16]

    @property
    def times(self) -> bool:
        return bool(self.planned.case.workload)

    @property
    def builds(self) -> list[str]:
        """Folders, within its model's."""
        if self.variants.gguf:
            return [] if self.model.file else [f"{GGUF_FOLDER}/{self.variants.gguf}"]
        return [part.name for part in self.variants.parts] if self.planned.engine.runs is Variants else []

    def all_keywords(self, shared: dict[str, Any]) -> dict[str, Any]:
        """As `run` or `eval` takes them."""
        taken = {
            name: value for name, value in shared.items() if self.times or all_settings()[name].flag.scores
        }
        return self.keywords | taken

    def skip_reason(self, *, on_this_machine: bool) -> str | None:
        return self.planned.refusal() or (self.planned.machine_refusal() if on_this_machine else None)


@dataclass(frozen=True)
class Plan:
    name: str
    settings: SweepSettings
    keywords: dict[str, Any]  # Of all its cases.
    entries: list[Entry]
    defaults: int

    @property
    def building(self) -> Building:
        return Building.take(self.keywords)


def builtin_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted(builtin_folder("sweeps").glob("*.yaml"))}


def make_plan(reference: str, overrides: Axes, flags: dict[str, Any]) -> Plan:
    sweep = _read(reference, overrides)
    beside, shared = sweep.path.parent, _DEFAULTS | sweep.keywords | flags
    files: dict[str, Any] = {
        name: located(sweep.keywords[name], beside) for name in ("calibration", "prompts") if name in shared
    }
    shared |= files
    building, rounds = Building.take(shared), shared.pop("rounds")
    salted = _SALTED | {name: value for name, value in sweep.keywords.items() if name not in _UNSALTED}
    name = "-".join(filter(None, (sweep.settings.project, sweep.settings.run))) or sweep.path.stem
    defaults = defaults_of(journal_folder(shared["results"], name))
    sweep, shared = (
        replace(sweep, keywords=keywords_of(defaults) | sweep.keywords | files),
        keywords_of(defaults) | shared,
    )
    named_models, types = (
        dict.fromkeys(value for part in sweep.parts for value in part.axes.get(axis, ()))
        for axis in ("model", "gguf")
    )
    models = describe_models(named_models, types, beside, building.out, building.source_overrides)
    places = {recipe: part.place for part in reversed(sweep.parts) for recipe in part.axes.get("recipe", ())}
    known = describe_variants(places, beside, building.recipe_overrides)
    if "baseline" in shared:
        every = (subject for part in sweep.parts for subject in _subjects(part, models, known))
        shared["baseline"] = require_choice(
            "baseline", shared["baseline"], {subject.name for *_, subject in every}
        )
    entries, every_axis = {}, axis_names()
    of_workloads = {
        name: [key for key in declared(workload.settings_type) if key not in Lengths.model_fields]
        for name, workload in WORKLOADS.items()
    }
    for part in sweep.parts:
        names = [*KEY_AXES, *(name for name in every_axis if name in part.axes)]
        timing = {"rounds": rounds} | part.keywords
        for model, recipe, variants in _subjects(part, models, known):
            for planned, scoring in _cases(sweep, part, artifacts_of(models[model], variants)):
                keys, ours = planned.case.flat(), of_workloads.get(planned.case.workload or "", [])
                idle = {name for settings in of_workloads.values() for name in settings} - set(ours)
                # A file that names no load gets the usual ones, and each of those is a case.
                listed = [
                    *(name for name in names if name not in idle and name not in ours),
                    *(name for name in ours if name in every_axis),
                ]
                axes = {name: keys.get(name) for name in listed}
                axes["kv_dtype"] = _CACHE_NAMES.get(axes["kv_dtype"], axes["kv_dtype"])
                named = axes | {"model": model, "recipe": recipe, "gguf": variants.gguf}
                if any(
                    all(named.get(name) in values for name, values in rule.items()) for rule in part.rules
                ):
                    continue
                of_scoring = (
                    _located_evaluation(scoring, beside) | {"kernel": axes["kernel"]}
                    if scoring
                    else axes | timing
                )
                values = [*axes.values(), of_scoring.get("rounds"), scoring]
                asked = (planned.case.model, variants.name, *values)
                salt = {name: value for name, value in salted.items() if name not in idle}
                salt |= {"seconds": _SALTED["seconds"]} if scoring else {}
                entry = Entry(asked, salt, planned, models[model], variants, of_scoring)
                entries[entry.key] = entry
    if not entries:
        raise InputError(f"{sweep.path} has no cases. Check its exclude rules, `timing` and `evaluations`.")
    return Plan(name, sweep.settings, shared, list(entries.values()), defaults)


def journal_folder(results: Path, name: str) -> Path:
    return results / f"sweep-{file_name(name)}"


def groups_of(entries: Iterable[Entry]) -> dict[str, list[list[Entry]]]:
    """By model: the cases that differ only in variant, kernel and engine, and so take turns."""
    groups: dict[str, dict[str, list[Entry]]] = {}
    for entry in entries:
        groups.setdefault(entry.model.name, {}).setdefault(
            repr(entry.keywords | {"kernel": None, "engine": None}), []
        ).append(entry)
    return {model: list(group.values()) for model, group in groups.items()}


def _read(reference: str, overrides: Axes) -> Sweep:
    path = Path(reference) if Path(reference).is_file() else builtin_sweeps().get(reference)
    if path is None:
        raise InputError(
            f"{reference} is neither a file nor a built-in sweep. {suggest(reference, builtin_sweeps())}"
        )
    require_small(path)
    text = read_text(path)
    return (
        xft.read_case_list(path, text, overrides) if xft.is_case_list(text) else read_matrix(path, overrides)
    )


def _subjects(
    part: Part, models: dict[str, Model], known: dict[str, Weights]
) -> Iterator[tuple[str, str | None, Weights]]:
    """Each with its model and its recipe as the file names them."""
    for model in part.axes["model"]:
        if file := models[model].file:
            yield model, None, Weights(gguf=file.name)
        else:
            yield from ((model, recipe, known[recipe]) for recipe in part.axes.get("recipe", ()))
            yield from ((model, None, Weights(gguf=gguf_type)) for gguf_type in part.axes.get("gguf", ()))


def _cases(sweep: Sweep, part: Part, artifacts: Sequence[Artifact]) -> Iterator[tuple[Planned, str | None]]:
    """Each with its evaluation, if it scores."""
    axes = {name: values for name, values in part.axes.items() if name not in SUBJECTS}
    if sweep.settings.timing:
        request = Request.of({"workload": "generate"} | sweep.keywords | axes, times=True)
        timings = (planned for artifact in artifacts for planned in plan_timings(artifact, request))
        for planned in sorted(timings, key=lambda planned: request.engines.index(planned.engine)):
            if planned.case.variant == planned.artifact.name:
                yield planned, None
    if sweep.evaluations:
        only_steps = sweep.settings.timing and axes.get("workload") == ("step",)
        precision = sweep.keywords.get("inference_precision", "f32" if only_steps else None)
        request = Request.of({"kernel": axes.get("kernel"), "inference_precision": precision}, times=False)
        yield from itertools.product(plan_scores(artifacts[0], request), sweep.evaluations)


def _located_evaluation(evaluation: str, beside: Path) -> dict[str, Any]:
    settings = json.loads(evaluation)
    if "data" in settings:
        settings["data"] = located(settings["data"], beside)
    if "tasks" in settings:
        settings["tasks"] = [
            located(task, beside) if Path(task).suffix else task for task in settings["tasks"]
        ]
    return settings

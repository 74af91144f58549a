"""From a sweep file to its cases, the groups that run together, and what this machine must skip."""

import functools
import hashlib
import json
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ovbench.bench.cases import require_within_limit
from ovbench.console import format_bytes
from ovbench.errors import InputError, OvbenchError, Skipped, suggest
from ovbench.files import builtin_folder, hash_json, read_text
from ovbench.machine import this_machine
from ovbench.options import FLOAT_NAMES, as_overrides
from ovbench.results.schema import Case
from ovbench.sources.shaping import split_shaping
from ovbench.sources.yaml_files import require_small
from ovbench.sweep import xft
from ovbench.sweep.matrix import Axes, Matrix, Point, Sweep, is_excluded, read_matrix
from ovbench.sweep.sizes import Sizes
from ovbench.sweep.subjects import Model, Variants, describe_model, describe_variants, located
from ovbench.topology import place, usable_topology

_CACHE_BYTES = {"f32": 4, "u8": 1, "u4": 1}


@dataclass(frozen=True)
class Entry:
    """A case, with all that running it takes."""

    key: str  # The same whenever the same thing is asked for.
    point: Point
    model: Model
    variants: Variants

    @property
    def builds(self) -> list[str]:
        return [] if self.point.engine == "torch" else [part.name for part in self.variants.parts]

    def case(self) -> Case:
        values = {name: value for name, value in self.point._asdict().items() if name in Case.model_fields}
        return Case.model_validate(values | {"model": self.model.name, "variant": self.variants.name})


@dataclass(frozen=True)
class Plan:
    name: str
    settings: Matrix
    entries: list[Entry]


def builtin_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted(builtin_folder("sweeps").glob("*.yaml"))}


def make_plan(reference: str, models: Path, overrides: Axes) -> Plan:
    sweep = _read(reference, overrides)
    beside, settings = sweep.path.parent, sweep.settings
    if settings.calibration:
        settings = settings.model_copy(update={"calibration": located(settings.calibration, beside)})
    shaping, recipe_overrides = split_shaping(as_overrides(settings.set), settings.synthetic, None)
    model_of = functools.cache(lambda given: describe_model(given, beside, models, shaping))
    variants = {
        name: describe_variants(name, beside, recipe_overrides, where) for name, where in sweep.places.items()
    }
    shared = settings.model_dump(include={"seconds", "synthetic", "set", "baseline"}) | {
        "calibration": sweep.settings.calibration
    }
    salts = {
        name: hash_json([shared, [part.recipe.settings() for part in own.parts]])
        for name, own in variants.items()
    }
    locate = functools.cache(lambda evaluation: _located_evaluation(evaluation, beside))
    entries = {}
    for given, rules in sweep.points.items():
        model, own = model_of(given.model), variants[given.recipe]
        for point in _with_defaults(given, own):
            if not is_excluded(point, rules):
                named = point._replace(model=model.name, recipe=own.name)
                key = hashlib.sha256(f"{tuple(named)} {salts[given.recipe]}".encode()).hexdigest()[:16]
                entries[key] = Entry(
                    key, point._replace(evaluation=point.evaluation and locate(point.evaluation)), model, own
                )
    if not entries:
        raise InputError(f"{sweep.path} has no cases. Check its exclude rules, `timing` and `evaluations`.")
    return Plan(
        "-".join(filter(None, (settings.project, settings.run))) or sweep.path.stem,
        settings,
        list(entries.values()),
    )


def groups_of(entries: Iterable[Entry]) -> dict[str, list[list[Entry]]]:
    """By model: the cases that differ only in variant and kernel, and so take turns."""
    groups: dict[str, dict[object, list[Entry]]] = {}
    for entry in entries:
        groups.setdefault(entry.model.name, {}).setdefault(entry.point[3:], []).append(entry)
    return {model: list(own.values()) for model, own in groups.items()}


def skip_reason(entry: Entry, *, on_this_machine: bool) -> str | None:
    try:
        _require_sense(entry)
        if on_this_machine:
            _require_machine(entry)
    except OvbenchError as reason:
        return str(reason)
    return None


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


def _with_defaults(point: Point, variants: Variants) -> Iterator[Point]:
    """Keys that do not apply are emptied, so that cases which differ only in them run once."""
    if point.engine == "torch":
        point = point._replace(kernel="stock", kv_dtype=None)
    else:
        point = point._replace(
            device="cpu", kv_dtype=(point.kv_dtype or "f16") if point.workload == "generate" else None
        )
    if point.workload == "step":
        point = point._replace(new_tokens=None)
    for kernel in [point.kernel] if point.kernel else ["stock", "sparse"][: 1 + variants.is_sparse]:
        yield point._replace(kernel=kernel)


def _located_evaluation(evaluation: str, beside: Path) -> str:
    settings = json.loads(evaluation)
    if "data" in settings:
        settings["data"] = located(settings["data"], beside)
    if "tasks" in settings:
        settings["tasks"] = [
            located(task, beside) if Path(task).suffix else task for task in settings["tasks"]
        ]
    return json.dumps(settings)


def _require_sense(entry: Entry) -> None:
    point, model, variants = entry.point, entry.model, entry.variants
    if model.problem:
        raise Skipped(model.problem)
    if point.evaluation and model.synthetic:
        raise Skipped("Synthetic weights cannot be scored.")
    if len(variants.parts) > 1 and (point.engine, point.workload) != ("openvino", "generate"):
        raise Skipped("A hybrid takes the openvino engine and the generate workload.")
    if point.engine == "torch" and variants.name not in FLOAT_NAMES.values():
        raise Skipped("PyTorch would only simulate its quantization, at float speed.")
    if (
        point.kernel == "sparse"
        and not variants.is_sparse
        and not any(part.recipe.quantize and part.recipe.quantize.scheme == "keep" for part in variants.parts)
    ):
        raise Skipped("The sparse kernel needs a pruned int8 recipe.")
    if point.context:
        require_within_limit(model.config, model.name, point.context, point.new_tokens)


def _require_machine(entry: Entry) -> None:
    point, machine = entry.point, this_machine()
    if point.sockets or point.threads:
        _require_placement(point.sockets, point.threads)
    if point.device == "cuda":
        if not _has_gpu():
            raise Skipped("It needs a CUDA GPU, and this machine has none.")
    elif sizes := Sizes.of(entry.model.config):
        tokens = (point.batch or 1) * ((point.context or 0) + (point.new_tokens or 0))
        cache = tokens * sizes.cached_values * _CACHE_BYTES.get(point.kv_dtype or "f32", 2)
        needed = sum(sizes.variant_bytes(part.recipe) for part in entry.variants.parts) + 2 * cache
        if needed > machine.memory_bytes:
            raise Skipped(
                f"It needs {format_bytes(needed)} of memory, and this machine has "
                f"{format_bytes(machine.memory_bytes)}."
            )


@functools.cache
def _require_placement(sockets: int | None, threads: int | None) -> None:
    place(usable_topology(), sockets, threads, this_machine().usable_cpus)


@functools.cache
def _has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi"))
        and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    )

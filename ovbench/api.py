"""The Python API. Keyword arguments are the command line's flags, with underscores.

Bad input raises `InputError`; a case that fails is a row with its reason.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def compress(
    source: str | os.PathLike[str] | None = None,
    recipe: Paths = (),
    *,
    out: str | os.PathLike[str] = "models",
    calibration: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    name: str | None = None,
    force: bool = False,
    synthetic: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> list[Path]:
    """Build a variant for each recipe, or reuse one that matches, and return their folders."""
    from ovbench.compress.recipe import NamedRecipe, available_recipes, load_recipes, split_hybrid
    from ovbench.compress.variants import BuildOptions, default_source, make_variants
    from ovbench.errors import InputError
    from ovbench.options import as_list, as_overrides
    from ovbench.sources.shaping import split_shaping

    shaping, overrides = split_shaping(as_overrides(set), synthetic, revision)
    references = [part for reference in as_list(recipe) for part in split_hybrid(os.fspath(reference))]
    recipes = load_recipes(references, overrides)
    if not recipes:
        raise InputError(f"Give a --recipe: a YAML file, or one of {', '.join(available_recipes())}.")
    if name is not None:
        if len(recipes) > 1:
            raise InputError("--name names one variant. Give one recipe with it.")
        recipes = [NamedRecipe(name, recipes[0].recipe)]
    reference = os.fspath(source) if source else default_source(recipes)
    resolved = shaping.resolve(reference, Path(out))
    options = BuildOptions(os.fspath(calibration) if calibration else None, force, trust_remote_code)
    return make_variants(resolved, recipes, Path(out) / resolved.name, options)


def run(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Time the targets, save results and scripts, and return the rows."""
    from ovbench.bench.session import run_session
    from ovbench.options import RunOptions, parse_options
    from ovbench.results.rows import make_rows

    return make_rows(run_session(_paths(targets), parse_options(RunOptions, options)))


def evaluate(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Score the targets, save the results, and return a `quality` row for each variant."""
    from ovbench.bench.session import eval_session
    from ovbench.options import EvalOptions, parse_options
    from ovbench.results.rows import make_rows

    return make_rows(eval_session(_paths(targets), parse_options(EvalOptions, options)))


def sweep(file: str | os.PathLike[str], *, dry_run: bool = False, **options: Any) -> list[dict[str, Any]]:
    """Run or resume a sweep, and return the rows of all its cases."""
    from ovbench.results.rows import make_rows
    from ovbench.sweep.preview import planned_rows
    from ovbench.sweep.session import open_sweep, run_sweep

    opened = open_sweep(file, **options)
    return planned_rows(*opened) if dry_run else make_rows(run_sweep(*opened))


def load_results(paths: Paths = "results", *, baseline: str | None = None) -> list[dict[str, Any]]:
    """The rows of ovbench's and other tools' results: files, or folders that are searched."""
    from ovbench.results.readers.files import load_rows

    return load_rows(map(Path, _paths(paths)), baseline)


def _paths(given: Paths) -> list[str]:
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]

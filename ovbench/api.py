"""The Python API. Keyword arguments are the command line's flags, with underscores.

Bad input raises `InputError`; a case that fails is a row with its reason.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovbench.system.scratch import remove_dead_scratch
from ovbench.system.support import require_supported_system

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
    gguf: str | Sequence[str] = (),
    chat: str = "auto",
) -> list[Path]:
    """Build a variant for each recipe, or reuse one that matches, and return their folders.

    The files of the `gguf` types follow them.
    """
    from ovbench.compression.settings import Building
    from ovbench.compression.variants import compress_source
    from ovbench.targets.orders import gguf_maker

    _begin()
    building, reference = Building.take(locals()), os.fspath(source or "")
    make_files = gguf_maker(reference, building) if building.gguf else list
    folders = (
        compress_source(reference, building, name) if building.recipe or name or not building.gguf else []
    )
    return [*folders, *make_files()]


def run(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Time the targets, save results and scripts, and return the rows."""
    from ovbench.reporting.selection import add_costs, read_prices
    from ovbench.settings import as_list

    prices = read_prices(list(map(str, as_list(options.pop("price", None)))))
    add_costs(rows := _measure(targets, options, times=True), prices)
    return rows


def evaluate(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Score the targets, save the results, and return a `quality` row for each variant."""
    return _measure(targets, options, times=False)


def sweep(file: str | os.PathLike[str], *, dry_run: bool = False, **options: Any) -> list[dict[str, Any]]:
    """Run or resume a sweep, and return the rows of all its cases."""
    from ovbench.results.rows import make_rows
    from ovbench.sweeping.preview import planned_rows
    from ovbench.sweeping.running import open_sweep, run_sweep

    _begin()
    opened = open_sweep(file, **options)
    return planned_rows(*opened) if dry_run else make_rows(run_sweep(*opened))


def load_results(paths: Paths = "results", *, baseline: str | None = None) -> list[dict[str, Any]]:
    """The rows of ovbench's and other tools' results: files, or folders that are searched."""
    from ovbench.results.readers.files import load_rows

    return load_rows(map(Path, _paths(paths)), baseline)


def _begin() -> None:
    require_supported_system()
    remove_dead_scratch()


def _measure(targets: Paths, keywords: dict[str, Any], *, times: bool) -> list[dict[str, Any]]:
    from ovbench.bench.request import Request, require_use
    from ovbench.bench.running import measure
    from ovbench.results.rows import make_rows

    _begin()
    request = Request.of(keywords, times=times)
    require_use(keywords, request)
    return make_rows(measure(_paths(targets), request))


def _paths(given: Paths) -> list[str]:
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]

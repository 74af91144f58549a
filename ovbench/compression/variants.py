"""The `compress` command's work: plan, then build what is missing in a child process."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.artifacts.locks import unused
from ovbench.artifacts.variant import own_files_of
from ovbench.compression.following import follow_source
from ovbench.compression.plan import Job, must_build, plan_jobs
from ovbench.compression.recipe.loading import NamedRecipe, available_recipes, load_recipes, split_hybrid
from ovbench.compression.settings import Building
from ovbench.models.sizes import require_plausible
from ovbench.models.source import Source
from ovbench.system.child import call_in_child, importing
from ovbench.system.console import say, status, warn
from ovbench.system.errors import InputError
from ovbench.system.model_files import description_files
from ovbench.system.ownership import is_copy, require_replaceable
from ovbench.text.chats import Chat, calibration_text
from ovbench.text.corpus import Text

DEFAULT_CARD = "mpt-7b"


@dataclass(frozen=True)
class BuildOptions:
    calibration: str | Path | None = None
    force: bool = False
    trust_remote_code: bool = False
    for_sweep: bool = False
    chat: Chat = "auto"


def compress_source(reference: str, building: Building, name: str | None) -> list[Path]:
    overrides = building.source_overrides
    references = [part for recipe in building.recipe for part in split_hybrid(recipe)]
    recipes = load_recipes(references, building.recipe_overrides)
    if not recipes:
        raise InputError(f"Give a --recipe: a YAML file, or one of {', '.join(available_recipes())}.")
    warn_of_idle_calibration(recipes, building)
    if name is not None:
        if len(recipes) > 1:
            raise InputError("--name names one variant. Give one recipe with it.")
        recipes = [replace(recipes[0], name=name)]
    source = overrides.resolve(reference or _default_source(recipes), building.out)
    options = BuildOptions(
        building.calibration, building.force, building.trust_remote_code, chat=building.chat
    )
    return make_variants(source, recipes, building.out / source.name, options)


def warn_of_idle_calibration(recipes: Sequence[NamedRecipe], building: Building) -> None:
    """Not an error: a budget is often given once, for whatever is built."""
    given = [f"--set {key}" for key in building.set if key.startswith("calibration.")]
    given += ["--calibration"] * bool(building.calibration and not building.gguf)
    if given and recipes and not any(named.recipe.needs_text for named in recipes):
        warn(f"None of these recipes reads text, so nothing uses {' or '.join(given)}.")


def _default_source(recipes: Sequence[NamedRecipe]) -> str:
    models = {named.recipe.model for named in recipes} - {None}
    if len(models) > 1:
        raise InputError("These recipes name different models. Give a SOURCE, or compress them one by one.")
    model = next(iter(models), None)
    say(
        f"No SOURCE given: using {model}, from the recipe."
        if model
        else f"No SOURCE given: using the {DEFAULT_CARD} card."
    )
    return model or DEFAULT_CARD


def make_variants(
    source: Source, recipes: Sequence[NamedRecipe], model_folder: Path, options: BuildOptions
) -> list[Path]:
    require_plausible(source.config, source.name)
    source.declared_quantization()  # Refuses a layout that cannot be read.
    needs_text = not source.synthetic and any(named.recipe.needs_text for named in recipes)
    if source.synthetic and options.calibration:
        warn("--calibration is not used: synthetic weights are not calibrated on text.")
    text = calibration_text(options.calibration, options.chat, source.checkpoint) if needs_text else None
    jobs = plan_jobs(source, recipes, text, model_folder, options.for_sweep)
    outdated = follow_source(source, model_folder)
    for job in (job for job in jobs if job.name in outdated and not options.force):
        raise InputError(f"{outdated[job.name]} Pass --force to replace it, or --name to build beside it.")
    missing = [job for job in jobs if must_build(job, options.force)]
    if missing:
        weights = " with synthetic weights" if source.synthetic else ""
        with contextlib.ExitStack() as locks:
            for job in missing:
                locks.enter_context(unused(job.folder))
                _require_place_for_copies(source, job.folder)
            status(f"Building {', '.join(job.name for job in missing)} from {source.reference}{weights} ...")
            call_in_child(_build, source, missing, text, options)
    return [job.folder for job in jobs]


def _require_place_for_copies(source: Source, folder: Path) -> None:
    if checkpoint := source.folder:
        names = (
            name for name in description_files(checkpoint) if not is_copy(checkpoint / name, folder / name)
        )
        require_replaceable(folder, names, own_files_of(folder))


def _build(source: Source, jobs: list[Job], text: Text | None, options: BuildOptions) -> None:
    with importing():
        from ovbench.compression.build import build
    build(source, jobs, text, force=options.force, trust_remote_code=options.trust_remote_code)

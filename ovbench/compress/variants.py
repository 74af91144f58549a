"""The `compress` command's work: plan, then build what is missing in a child process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.child import call_in_child
from ovbench.compress.plan import Job, must_build, plan_jobs, warn_of_mixed_sources
from ovbench.compress.recipe import NamedRecipe
from ovbench.console import say, warn
from ovbench.errors import InputError
from ovbench.sources.source import Source
from ovbench.sources.text import Text, load_text

DEFAULT_CARD = "mpt-7b"


@dataclass(frozen=True)
class BuildOptions:
    calibration: str | Path | None = None
    force: bool = False
    trust_remote_code: bool = False


def default_source(recipes: Sequence[NamedRecipe]) -> str:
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
    source.declared_quantization()  # Refuses a layout that cannot be read.
    needs_text = not source.synthetic and any(named.recipe.needs_text for named in recipes)
    if source.synthetic and options.calibration:
        warn("--calibration is not used: synthetic weights are not calibrated on text.")
    text = load_text(options.calibration, "calibration") if needs_text else None
    jobs = plan_jobs(source, recipes, text, model_folder)
    missing = [job for job in jobs if must_build(job, options.force)]
    if missing:
        warn_of_mixed_sources(missing)
        weights = " with synthetic weights" if source.synthetic else ""
        say(f"Building {', '.join(job.name for job in missing)} from {source.reference}{weights} ...")
        call_in_child(_build, source, missing, text, options)
    return [job.folder for job in jobs]


def _build(source: Source, jobs: list[Job], text: Text | None, options: BuildOptions) -> None:
    from ovbench.compress.build import build

    build(source, jobs, text, force=options.force, trust_remote_code=options.trust_remote_code)

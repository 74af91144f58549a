"""Decides which variants must be built, without loading any heavy library."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts.manifest import MANIFEST_FILE, Manifest, SourceRecord, TextRecord
from ovbench.artifacts.variant import SWEEP_MARK, Variant
from ovbench.compression.recipe.differences import changed_keys, for_model, spelt
from ovbench.compression.recipe.loading import NamedRecipe
from ovbench.compression.recipe.schema import Recipe
from ovbench.models.source import Source
from ovbench.system.console import say
from ovbench.system.errors import InputError
from ovbench.system.files import hash_json
from ovbench.system.model_files import description_hash
from ovbench.text.corpus import Text


@dataclass(frozen=True)
class Job:
    """One variant to make."""

    folder: Path
    recipe: Recipe
    source: SourceRecord
    text: TextRecord | None
    for_sweep: bool = False
    description: str | None = None  # A hash of the source's tokenizer and template.

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.source, self.recipe.settings(), self.text)


def fingerprint_of(source: SourceRecord, recipe: dict[str, Any], text: TextRecord | None) -> str:
    return hash_json([source.sha256, recipe, text.sha256 if text else None])


def source_record(source: Source) -> SourceRecord:
    return SourceRecord(
        reference=source.reference,
        revision=source.revision,
        sha256=source.content_hash,
        synthetic=source.synthetic,
        layers=source.layers,
        stand_in_for=source.stand_in_for,
    )


def plan_jobs(
    source: Source,
    recipes: Sequence[NamedRecipe],
    text: Text | None,
    model_folder: Path,
    for_sweep: bool = False,
) -> list[Job]:
    record = source_record(source)
    described = TextRecord.of(text) if text else None
    jobs, description = [], description_hash(source.folder) if source.folder else None
    for named in recipes:
        if not named.name or named.name.startswith(".") or Path(named.name).name != named.name:
            raise InputError(
                f"'{named.name}' cannot name a variant. Use a name without slashes or a leading dot."
            )
        recipe = for_model(named.recipe, source.config, synthetic=source.synthetic)
        if recipe.calibration.length != named.recipe.calibration.length:
            limit = recipe.calibration.length
            say(f"{named.name}: calibration windows are cut to the model's limit of {limit} tokens.")
        read = described if recipe.needs_text else None
        jobs.append(Job(model_folder / named.name, recipe, record, read, for_sweep, description))
    return jobs


def must_build(job: Job, force: bool) -> bool:
    """False when the variant is there already. Anything else in its place is an error, unless forced."""
    if not job.folder.exists() or (job.folder.is_dir() and not any(job.folder.iterdir())):
        return True
    if not (job.folder / MANIFEST_FILE).exists():
        raise InputError(
            f"{job.folder} is in the way, and ovbench did not build it. Move it, or choose another --name."
        )
    if force:
        return True
    variant = Variant.open(job.folder)
    assert variant.manifest
    if variant.manifest.fingerprint == job.fingerprint:
        variant.verify()
        if not job.for_sweep:
            with contextlib.suppress(OSError):  # The user wants it too, so no sweep may delete it.
                (job.folder / SWEEP_MARK).unlink()
        say(f"{job.folder} is up to date.")
        return False
    raise InputError(
        f"{job.folder} exists, but {_difference(variant.manifest, job)}. "
        "Pass --force to replace it, or --name to build beside it."
    )


def _difference(manifest: Manifest, job: Job) -> str:
    if manifest.source.sha256 != job.source.sha256:
        kind = "synthetic " if manifest.source.synthetic else ""
        return f"was built from other weights ({kind}{manifest.source.reference})"
    if changed := changed_keys(manifest.recipe, job.recipe):
        return f"was built with another recipe ({spelt(changed)})"
    return f"was calibrated on other text ({manifest.calibration.name if manifest.calibration else 'none'})"

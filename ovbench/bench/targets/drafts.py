"""The small models that --draft names. Each is built by the recipe of the variant that it guesses for."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ovbench.artifacts.artifact import Artifact, Variants
from ovbench.artifacts.drafts import require_same_tokens
from ovbench.artifacts.locks import held
from ovbench.artifacts.variant import is_variant
from ovbench.bench.targets.orders import Order, order_for
from ovbench.bench.targets.target import resolve_target
from ovbench.compression.settings import Building
from ovbench.models.overrides import SourceOverrides
from ovbench.system.errors import InputError


def draft_orders(references: Sequence[str], orders: Sequence[Order], building: Building) -> list[Order]:
    """Raises InputError for one that cannot guess for these models."""
    recipes = {named.name: named for order in orders for named in order.all_recipes()} if references else {}
    found = []
    for reference in references:
        is_built = is_variant(Path(reference).expanduser())
        target = resolve_target(reference, () if is_built else ["int8"], building.out, SourceOverrides())
        if not is_built:
            if not recipes:
                raise InputError(
                    f"No recipe is known to build {reference} by. Give --draft a variant's folder."
                )
            target = replace(target, folders=[target.model_folder / name for name in recipes], recipes={})
        found.append(order_for(target, {} if is_built else recipes, building))
        for order in orders:
            require_same_tokens(*(_tokenizer_of(one) for one in (order, found[-1])))
    return found


def with_drafts(artifact: Artifact, orders: Sequence[Order], holding: ExitStack) -> Artifact:
    """A draft that was given as a variant guesses for all."""
    if not isinstance(artifact, Variants):
        return artifact
    folders = (
        folder
        for order in orders
        for folder in order.target.folders
        if folder.name == artifact.name or is_variant(Path(order.target.reference).expanduser())
    )
    return replace(artifact, drafts=[holding.enter_context(held(folder)) for folder in folders])


def _tokenizer_of(order: Order) -> Path:
    built = (folder for folder in order.target.needed if is_variant(folder))
    source = None if (folder := next(built, None)) else order.target.source()
    return folder or (source and source.folder) or order.target.model_folder

"""Which recipes each key of `--set` applies to. Every command, script and sweep asks here."""

import copy
from collections.abc import Mapping

from ovbench.compression.recipe.schema import Recipe, parse_n_of_m
from ovbench.compression.schemes import SCHEMES
from ovbench.system.errors import InputError, suggest
from ovbench.system.yaml_files import Document, keys_at

_STEPS = ("prune", "recover", "distill", "quantize")
_SECTIONS = ("calibration", *_STEPS, "runtime")

Overrides = dict[str, str]


def share_out(overrides: Mapping[str, str], recipes: Mapping[str, Document]) -> dict[str, Overrides]:
    """The keys for each recipe. `prune.sparsity` is meant for those that prune, not for fp32 beside them."""
    shares: dict[str, Overrides] = {name: {} for name in recipes}
    for key, value in overrides.items():
        _require_known(key, value)
    for key, value in overrides.items():
        section = key.partition(".")[0]
        receivers = [
            name
            for name, recipe in recipes.items()
            if (section not in _STEPS or recipe.values.get(section) is not None or len(recipes) == 1)
            and _scheme_takes(key, overrides, recipe)
        ]
        if not receivers:
            raise InputError(f"--set {key}={value} applies to nothing: {_why_idle(key, recipes)}")
        for name in receivers:
            shares[name][key] = value
    return shares


def overridden(recipe: Document, overrides: Overrides) -> Recipe:
    implied = {"prune.sparsity": "null"} if parse_n_of_m(overrides.get("prune.pattern", "")) else {}
    if "calibration.samples" in overrides:
        implied["calibration.fewest_samples"] = "null"
    document = copy.deepcopy(recipe)
    for key, value in (implied | overrides).items():
        document.override(key, value)
    return document.validate(Recipe)


def _require_known(key: str, value: str) -> None:
    section, dot, name = key.partition(".")
    if section not in (_SECTIONS if dot else Recipe.model_fields):
        raise InputError(f"--set {key}={value}: unknown key '{section}'. {suggest(section, _SECTIONS)}")
    if dot and name not in (known := keys_at(Recipe, (section,))):
        raise InputError(f"--set {key}={value}: unknown key '{key}'. {suggest(name, known)}")


def _scheme_takes(key: str, overrides: Mapping[str, str], recipe: Document) -> bool:
    section, _, name = key.partition(".")
    if section != "quantize" or not name:
        return True
    values = recipe.values.get(section)
    tag = overrides.get("quantize.scheme") or (values.get("scheme") if isinstance(values, dict) else None)
    scheme = next((scheme for scheme in SCHEMES if scheme.tag() == str(tag).lower()), SCHEMES[0])
    return name in scheme.model_fields


def _why_idle(key: str, recipes: Mapping[str, Document]) -> str:
    section, _, name = key.partition(".")
    names = ", ".join(recipes)
    if not recipes:
        return "no recipe is named. Add --recipe, or leave it out."
    if len(recipes) > 1 and all(recipe.values.get(section) is None for recipe in recipes.values()):
        return f"none of {names} has a {section} step. Leave it out, or name one recipe to add the step to."
    schemes = ", ".join(scheme.tag() for scheme in SCHEMES if name in scheme.model_fields)
    return f"it is a key of the schemes {schemes}, and not of {names}. Leave it out."

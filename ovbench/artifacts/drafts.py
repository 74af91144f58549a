"""A small model that guesses for a large one."""

import functools
from pathlib import Path

from ovbench.artifacts.graph_set import GraphSet, suits
from ovbench.artifacts.variant import Variant
from ovbench.models.attention import rope_switch
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object, stamp_of

DRAFT_FOLDER = "draft"


def draft_name(variant: Variant) -> str:
    return f"{variant.model}/{variant.name}"


def require_same_tokens(model: Path, draft: Path) -> None:
    """Both are folders with a tokenizer."""
    ours, theirs = (
        _vocabulary(path := folder / "tokenizer.json", stamp_of(path)) for folder in (model, draft)
    )
    if not ours or ours != theirs:
        raise InputError(
            f"{draft} has no tokenizer.json with the tokens of {model}, so it cannot guess for it. "
            "Give a small model of the same family, or --draft lookup."
        )


def require_drafting(graph_set: GraphSet) -> None:
    variant = graph_set.variant
    if not graph_set.is_paged or rope_switch(variant.config) or variant.ir.recurrent_values:
        raise InputError(
            f"GenAI's speculative decoding cannot run {graph_set.variant.model}. Use --draft off."
        )


def open_draft(draft: Variant, beside: GraphSet) -> GraphSet:
    """On the same kernel, if that has a format for it."""
    require_same_tokens(beside.variant.folder, draft.folder)
    kernel = beside.our_kernel.name if beside.our_kernel else "stock"
    fitting = next(
        name for name in (kernel, "packed" if beside.our_kernel else "stock", "stock") if suits(draft, name)
    )
    require_drafting(graph_set := GraphSet.open(draft, fitting, None, beside.cache))
    return graph_set


@functools.lru_cache(maxsize=4)
def _vocabulary(path: Path, _version: object) -> object:
    return read_json_object(path).get("model", {}).get("vocab") if path.exists() else None

"""Tells apart models that have one name, so that no figure of one is held against the other's."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from ovbench.results.schema import LLAMA_CPP, Result
from ovbench.system.files import telling_end


def told_apart(results: Sequence[Result]) -> list[Result]:
    """In their order. Each such model is renamed after its folder, or else after its content."""
    by_name: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_name[result.case.model].append(result)
    names = {key: name for namesakes in by_name.values() for key, name in _new_names(namesakes).items()}
    return [
        result.model_copy(update={"case": result.case.model_copy(update={"model": names[id(result)]})})
        if id(result) in names
        else result
        for result in results
    ]


def _new_names(results: list[Result]) -> dict[int, str]:
    models = _models(results)
    if len(models) < 2:
        return {}
    folders, name = (
        {content: _folder(namesakes[0]) for content, namesakes in models.items()},
        results[0].case.model,
    )
    names: dict[int, str] = {}
    for content, folder in folders.items():
        others = [theirs for other, theirs in folders.items() if other != content]
        end = content[:8] if folder in others else telling_end(folder, others)
        names |= dict.fromkeys(
            map(id, models[content]), end if end.endswith(f"/{name}") else f"{name} ({end})"
        )
    return names


def _models(results: list[Result]) -> dict[str, list[Result]]:
    """By source. Weights made elsewhere join the model in their folder, or the only one of their shape."""
    sources: dict[str | None, set[str]] = defaultdict(set)  # By folder, and by shape.
    for result in (result for result in results if result.subject.source):
        for key in (_folder(result), result.subject.shape):
            sources[key].add(str(result.subject.source))
    twice = _folders_with_one_variant_twice(results)
    models: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        shape, folder = result.subject.shape, _folder(result)
        alike = sources[shape] if shape else set()
        near = sources[folder] & alike if shape else sources[folder]
        if (
            content := result.subject.source
            or _only(near)
            or (folder in twice and folder)
            or _only(alike)
            or shape
        ):
            models[content].append(result)
    return models


def _only(sources: set[str]) -> str | None:
    return next(iter(sources)) if len(sources) == 1 else None


def _folders_with_one_variant_twice(results: list[Result]) -> set[str]:
    """One run had other weights under the same names in each of them."""
    folders: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for result in (result for result in results if result.subject.fingerprint):
        if result.case.engine != "torch":
            folders[result.run, result.case.variant][result.subject.fingerprint] = _folder(result)
    return {folder for place in folders.values() if len(place) > 1 for folder in place.values()}


def _folder(result: Result) -> str:
    """That of its model."""
    path = PurePosixPath(result.subject.path)
    if result.case.engine == LLAMA_CPP and path.parent.parent.name == "gguf":
        return str(path.parents[2])
    return str(path if result.case.engine == "torch" else path.parent)

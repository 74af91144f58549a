"""Prints docs/reference.md from the declarations of the flags, the recipe keys and the row keys."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from typer.main import get_command

from ovbench.cli.main import app
from ovbench.compression.recipe.schema import Recipe
from ovbench.compression.schemes import SCHEMES, any_scheme
from ovbench.results.fields import FIELDS
from ovbench.system.yaml_files import Strict

_UNITS = {"ms": "ms", "long ms": "ms", "s": "s", "bytes": "bytes", "MB": "MB", "GB": "GB", "tokens": "tokens"}


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    escaped = ([" ".join(cell.replace("|", "\\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *escaped))


def flags() -> Iterator[Sequence[str]]:
    """One that several commands share stands once."""
    commands: dict[tuple[str, str], list[str]] = {}
    group: Any = get_command(app)
    for name, command in group.commands.items():
        context = command.context_class(command, info_name=name)
        for param in command.get_params(context):
            if param.param_type_name == "option" and not param.hidden and "--help" not in param.opts:
                commands.setdefault(param.get_help_record(context), []).append(name)
    return ((f"`{flag}`", ", ".join(names), text) for (flag, text), names in sorted(commands.items()))


def recipe_keys() -> Iterator[Sequence[str]]:
    for name, field in Recipe.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        section = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Strict)), None)
        if name == "quantize":
            section = any_scheme()
        if not section:
            yield f"`{name}`", "", field.description or ""
        for key, inner in section.model_fields.items() if section else ():
            meaning = inner.description or ""
            if name == "quantize":
                owners = [scheme for scheme in SCHEMES if key in scheme.model_fields]
                tags = ", ".join(scheme.tag() for scheme in owners)
                meaning = f"{owners[0].model_fields[key].description} It is for {tags}."
                meaning = f"One of {tags}." if key == "scheme" else meaning
            has_default = not inner.is_required() and inner.default is not None
            yield f"`{name}.{key}`", str(inner.default).lower() * has_default, meaning


def row_keys() -> Iterator[Sequence[str]]:
    for key, field in FIELDS.items():
        end = re.fullmatch(r"(.*)_(low|high)", key)
        meaning = f"the {end[2]} end of the 95% interval of `{end[1]}`" if end else field.meaning
        yield f"`{key}`", _UNITS.get(field.unit, ""), meaning


def reference() -> str:
    parts = [
        "# Flags and keys",
        "`python tools/reference.py > docs/reference.md` writes this page from the declarations in the code.",
        "## Flags",
        "The [Python API](python-api.md) takes the same names with underscores. "
        "[The server](deploying.md#settings) has its own.",
        table(("flag", "commands", "meaning"), flags()),
        "## Recipe keys",
        "Put these in a [recipe](recipes.md), or change one with `--set KEY=VALUE`.",
        table(("key", "default", "meaning"), recipe_keys()),
        "## Row keys",
        "JSON, CSV and the Python API give [rows](results.md#rows) with these keys.",
        table(("key", "unit", "meaning"), row_keys()),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())

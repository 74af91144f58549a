"""YAML files that users write, checked against a schema, with errors that name the line and key."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from ovbench.system.errors import InputError, suggest
from ovbench.system.files import read_text

MAX_VALUES = 100_000
MAX_DEPTH = 20
MAX_BYTES = 16 << 20

Key = tuple[str | int, ...]


def _percent_as_fraction(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        return float(value[:-1]) / 100
    return value


Fraction = Annotated[float, BeforeValidator(_percent_as_fraction)]


@dataclass(frozen=True)
class KeysOf:
    """Marks a section whose keys are those of another schema than its type."""

    schema: Callable[[], type[BaseModel]]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _keywords_in_any_case(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        keywords = {
            key
            for key, field in cls.model_fields.items()
            if Literal in map(get_origin, (field.annotation, *get_args(field.annotation)))
        }
        return values | {
            key: str(value).lower() for key, value in values.items() if value and key in keywords
        }


_Schema = TypeVar("_Schema", bound=BaseModel)


@dataclass
class Document:
    """Scalars stay text until the schema types them: YAML alone would read `2:4` as 124."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(str(path))
        require_small(path)
        try:
            root = yaml.compose(read_text(path), Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(
                f"{path}, line {line}: not valid YAML ({error.problem}). "
                "Indent with spaces, and write `key: value`."
            ) from None
        except (yaml.YAMLError, RecursionError):
            raise InputError(
                f"{path} is not a readable YAML file. Check that it is the right file."
            ) from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold lines of `key: value`.")
        document.values = document._convert(root, ())
        return document

    def override(self, key: str, text: str) -> None:
        """Apply `--set key=text`, making the sections that lead to the key."""
        parts = key.split(".")
        section = self.values
        for depth, part in enumerate(parts[:-1], start=1):
            if not isinstance(section.get(part), dict):
                section[part] = {}
                self.origins[tuple(parts[:depth])] = f"--set {key}={text}"
            section = section[part]
        section[parts[-1]] = None if text.lower() in ("", "null") else text
        self.origins[tuple(parts)] = f"--set {key}={text}"

    def validate(self, schema: type[_Schema]) -> _Schema:
        try:
            return schema.model_validate(self.values)
        except ValidationError as error:
            # A misspelt key also makes the right one look missing, so it is reported first.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = problem["loc"]
        origin = self.origins.get(key) or self.origins.get(key[:-1]) or self.name
        dotted = ".".join(map(str, key))
        if problem["type"] == "extra_forbidden":
            raise InputError(
                f"{origin}: unknown key '{dotted}'. {suggest(str(key[-1]), keys_at(schema, key[:-1]))}"
            )
        if problem["type"] == "missing":
            raise InputError(f"{origin}: the key '{dotted}' is missing. Add it.")
        if problem["type"] == "model_type":
            raise InputError(
                f"{origin}: '{dotted}' is a section. Give it keys: {', '.join(keys_at(schema, key))}."
            )
        given = f" (got {problem['input']!r})" if isinstance(problem["input"], str) else ""
        raise InputError(f"{origin}: {dotted}: {problem['msg'].removeprefix('Value error, ')}{given}.")

    def _convert(self, node: yaml.Node, key: Key) -> Any:
        self.origins.setdefault(key, self._place(node))
        if len(key) > MAX_DEPTH or len(self.origins) > MAX_VALUES:
            raise InputError(
                f"{self.name} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Simplify it."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        mapping = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise InputError(f"{self._place(name_node)}: a key must be a plain name.")
            name = name_node.value
            if name in mapping:
                raise InputError(f"{self._place(name_node)}: the key '{name}' appears twice. Remove one.")
            self.origins[(*key, name)] = self._place(name_node)
            mapping[name] = self._convert(value_node, (*key, name))
        return mapping

    def _place(self, node: yaml.Node) -> str:
        return f"{self.name}, line {node.start_mark.line + 1}"


def require_small(path: Path) -> None:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Check that it is the right file.")


def keys_at(schema: type[BaseModel], key: Key) -> list[str]:
    for part in key:
        if isinstance(part, str):  # Otherwise an index in a list of sections.
            field = schema.model_fields[part]
            marked = (mark.schema() for mark in field.metadata if isinstance(mark, KeysOf))
            options = (*marked, field.annotation, *get_args(field.annotation))
            schema = next(
                option for option in options if isinstance(option, type) and issubclass(option, BaseModel)
            )
    return list(schema.model_fields)

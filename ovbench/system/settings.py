"""How a setting is declared: once, as a field of a group. Flags, keywords and sweep keys follow from it."""

import functools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from ovbench.system.console import printable
from ovbench.system.errors import InputError, suggest

MOST_TOKENS = 1 << 24
MOST_SEQUENCES = 1 << 16
_TYPE_ALIASES = {"fp32": "f32", "fp16": "f16", "int8": "u8", "int4": "u4"}


@dataclass(frozen=True)
class Flag:
    metavar: str  # Empty for a switch. It ends in `...` where the flag may repeat.
    help: str
    sweep: str | bool = False  # Its key in sweep files, or True for its own name.
    scores: bool = False  # `eval` takes it too.
    needs_owner: str = ""  # How to name it, if without its engine or workload it is an error instead of idle.


def as_list(value: Any) -> list[Any]:
    """One value, several, or comma-separated text, without repeats. A path that exists is never split."""
    parts: list[Any] = []
    for item in [] if value is None else value if isinstance(value, list | tuple) else [value]:
        splits = isinstance(item, str) and not (item and Path(item[:255]).exists())
        parts += [part.strip() for part in item.split(",") if part.strip()] if splits else [item]
    return list({repr(part): part for part in parts}.values())


def percent_flag(flag: str, given: object) -> float:
    """5 and 5% are both 0.05. A bare 0.05 could be meant either way."""
    number = str(given).strip().removesuffix("%").strip()
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", number):
        raise InputError(f"{flag} {given}: give a percentage, such as 5%.")
    if 0 < float(number) < 1 and "%" not in str(given):
        raise InputError(f"{flag} {given} is ambiguous. Write {number}%, or {100 * float(number):g}%.")
    return float(number) / 100


def _keyword(value: Any) -> Any:
    return _TYPE_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


_Item = TypeVar("_Item")
Keyword = Annotated[_Item, BeforeValidator(_keyword)]
Several = Annotated[tuple[_Item, ...], BeforeValidator(as_list), Field(min_length=1)]
Length = Annotated[int, Field(ge=2, le=MOST_TOKENS)]
Sequences = Annotated[int, Field(ge=1, le=MOST_SEQUENCES)]
Processors = Annotated[int, Field(ge=1, le=4096)]


class Settings(BaseModel):
    """The settings that one step reads."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def take(cls, keywords: Mapping[str, Any]) -> Self:
        """Its own, from the keywords of a whole command."""
        try:
            return cls.model_validate(
                {name: value for name, value in keywords.items() if value not in (None, [], ())}
            )
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        flag = f"{flag_name(name)} {problem['input']}"
        if problem["type"] == "literal_error":
            known = (part for part in _parts(cls.model_fields[name].annotation) if isinstance(part, str))
            raise InputError(f"{flag} is not known. {suggest(str(problem['input']), known)}")
        raise InputError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}.")


@dataclass(frozen=True)
class Setting:
    field: FieldInfo
    flag: Flag

    @property
    def is_list(self) -> bool:
        return self.flag.metavar.endswith("...")

    @property
    def item_type(self) -> Any:
        """Of one value, or of the setting itself where that is no tuple."""
        tuples = (part for part in _parts(self.field.annotation) if get_origin(part) is tuple)
        whole = Annotated[self.field.annotation, *self.field.metadata]  # type: ignore[name-defined]
        return next((get_args(part)[0] for part in tuples), whole)


@functools.cache
def declared(*groups: type[Settings]) -> dict[str, Setting]:
    return {
        name: Setting(field, flag)
        for group in groups
        for name, field in group.model_fields.items()
        for flag in field.metadata
        if isinstance(flag, Flag)
    }


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def command_line(
    name: str,
    arguments: Sequence[str],
    keywords: Mapping[str, Any],
    settings: Mapping[str, Setting] | None = None,
) -> str:
    """The command that does what a function of the API was asked. `settings` give the switches' defaults."""
    words, passed = ["ovbench", name, *arguments], keywords.get("benchmark_app_args")
    for key, value in keywords.items():
        flag, default = flag_name(key), settings[key].field.default if settings and key in settings else False
        if isinstance(value, bool):
            words += [] if value == default else [flag if value else f"--no-{flag[2:]}"]
        elif isinstance(value, Mapping):
            words += [word for pair in value.items() for word in (flag, "{}={}".format(*pair))]
        elif value not in (None, [], ()) and key != "benchmark_app_args":
            items = list(map(str, value if isinstance(value, list | tuple) else [value]))
            repeated = items if key in ("set", "price", "filter") else [",".join(items)]
            words += [word for item in repeated for word in (flag, item)]
    return printable(shlex.join([*words, *(["--", *as_list(passed)] if passed else [])]))


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)

"""What an answer is held to, as plain data for the process that generates it."""

import json
from collections.abc import Iterator
from typing import Any, TypedDict

from .protocol import Refusal

# GenAI's structured output would pass over these.
_UNHEEDED = {"not", "if", "dependentRequired", "dependentSchemas", "uniqueItems", "contains", "multipleOf"}
_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class Grammar(TypedDict, total=False):
    schema: dict[str, Any]  # Of an answer that is no call.
    calls: list[tuple[str, dict[str, Any], str]]  # What stands before the arguments, their schema, and after.
    trigger: str  # Where the model may choose: the text that makes a call of what follows.
    is_single: bool


def require_heeded(schema: dict[str, Any], param: str) -> None:
    for keyword in _unheeded_in(schema):
        raise Refusal(f"This server cannot hold an answer to `{keyword}`. Take it out of the schema.", param)


def _unheeded_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from (key for key in _UNHEEDED if schema.get(key, False) is not False)
        yield from ["allOf"] * (isinstance(parts := schema.get("allOf"), list) and len(parts) > 1)
        named = (schema[key] for key in _OF_SCHEMAS if isinstance(schema.get(key), dict))
        schema = [*map(schema.get, _SCHEMAS), *(inner for group in named for inner in group.values())]
    for inner in schema if isinstance(schema, list) else ():
        yield from _unheeded_in(inner)


def structured_output(grammar: Grammar) -> Any:
    from openvino_genai import StructuredOutputConfig as Config

    if "calls" not in grammar:
        return Config(json_schema=json.dumps(grammar["schema"]))
    tags = [
        Config.Tag(before, Config.JSONSchema(json.dumps(schema)), after)
        for before, schema, after in grammar["calls"]
    ]
    calls = Config.TagsWithSeparator(tags, "\n", True, grammar["is_single"])
    if "schema" in grammar:
        calls = Config.Union(calls, Config.JSONSchema(json.dumps(grammar["schema"])))
    elif "trigger" in grammar:
        calls = Config.TriggeredTags([grammar["trigger"]], tags, False, grammar["is_single"])
    return Config(structural_tags_config=calls)

"""The requests of OpenAI's API, as far as they are honoured. Any other field is refused by its name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

_MOST_MESSAGES, _MOST_TOOLS, _MOST_STOPS, _LONGEST_STOP = 4096, 128, 16, 256
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400):
        super().__init__(message)
        kinds = {
            401: "authentication_error",
            429: "rate_limit_error",
            500: "server_error",
            503: "server_error",
        }
        self.status, kind = status, kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        """Clients send null, or an empty list or object, for what they do not use."""
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and (key in cls.model_fields or value not in ([], {}))
        }


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _Called(_Fields):
    name: str
    arguments: str = "{}"


class _Call(_Fields):
    id: str = ""
    index: int = 0
    type: Literal["function"] = "function"
    function: _Called


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] = ""
    name: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )


class Function(_Fields):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class _JsonSchema(_Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # It always is.
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class _ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class _StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Request(_Fields):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, lt=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    user: str | None = None  # It only names the caller.
    # These are taken where they ask for what happens anyway.
    n: Literal[1] = 1
    logprobs: Literal[False] = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of a union's attempts, the one that came furthest.
            first = error.errors()[0]["loc"][:1]
            problem = max(
                (found for found in error.errors() if found["loc"][:1] == first),
                key=lambda found: len(found["loc"]),
            )
        param = ".".join(
            str(part) for part in problem["loc"] if part not in ("str", "list") and "[" not in str(part)
        )
        if problem["type"] == "extra_forbidden":
            raise Refusal(
                f"This server cannot honour `{param}`. Leave it out.", param, "unsupported_parameter"
            )
        raise Refusal(f"`{param or 'body'}`: {problem['msg']}.", param or None, "invalid_value")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        kind, given = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != bool(given):
            raise Refusal("The type json_schema and the field `json_schema` go together.", "response_format")
        if given:
            return given.definition
        return {"type": "object", "additionalProperties": True} if kind == "json_object" else None


class CompletionRequest(Request):
    prompt: str | list[StrictInt] | Annotated[list[str | list[StrictInt]], Field(min_length=1, max_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[Tool], Field(max_length=_MOST_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, bool | int | str] = {}
    store: Literal[False] = False

"""A chat as the model's prompt, and the tool calls in its answer.

How a model writes a call is learnt from its own template. Where that shows none with arguments in JSON,
the system prompt asks for a common form.
"""

import contextlib
import json
import os
import re
import secrets
from typing import Any, NamedTuple

from .grammar import Grammar, require_heeded
from .protocol import ChatRequest, Function, Message, Refusal, Tool

_INSTRUCTION = """You can call these functions:
<tools>
{}
</tools>
Write each call as {}"""


class CallForm(NamedTuple):
    """Around the name and the arguments."""

    before: str
    between: str
    after: str

    @property
    def trigger(self) -> str:
        """A marker such as <tool_call>, or for want of one, all before the name."""
        marker = re.match(r"<[^<>]+>|\[\w+\]", self.before)
        return marker[0] if marker else self.before

    def written(self, name: str, arguments: str) -> str:
        return f"{self.before}{name}{self.between}{arguments}{self.after}"

    def calls_in(self, text: str) -> list[dict[str, Any]]:
        """Those that are whole, in OpenAI's form."""
        opening = re.compile(f"{re.escape(self.before)}([\\w.-]+?){re.escape(self.between)}\\s*(?={{)")
        calls, end = [], 0
        with contextlib.suppress(ValueError):
            while found := opening.search(text, end):
                _, end = json.JSONDecoder(strict=False).raw_decode(text, found.end())
                function = {"name": found[1], "arguments": text[found.end() : end]}
                # Mistral's templates take only nine letters and digits.
                calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
        return calls


_COMMON_FORM = CallForm('<tool_call>{"name": "', '", "arguments": ', "}</tool_call>")


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        own = self._own_form() if tokenizer.chat_template else None
        self.form, self.knows_tools = own or _COMMON_FORM, bool(own)

    def prompt(self, request: ChatRequest) -> str:
        if not self._tokenizer.chat_template:
            raise Refusal("This model has no chat template. Use /v1/completions.", "messages")
        tools = [
            tool.model_dump(exclude_unset=True) for tool in request.tools if request.tool_choice != "none"
        ]
        messages = list(map(self._for_template, request.messages))
        if tools and not self.knows_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            system.append(_INSTRUCTION.format(listed, self.form.written("NAME", "{...}")))
            messages, tools = [{"role": "system", "content": "\n\n".join(system)}, *messages], []
        for name in request.chat_template_kwargs:
            if name not in self._tokenizer.chat_template:
                raise Refusal(f"The chat template has no `{name}`. Leave it out.", "chat_template_kwargs")
        try:
            return self._rendered(messages, tools, asks=True, extra_context=request.chat_template_kwargs)
        except RuntimeError as error:
            cause = str(error).rpartition("rror: ")[2].partition(" at row ")[0].strip()[:200]
            raise Refusal(f"The model's chat template refuses these messages: {cause}", "messages") from None

    def grammar(self, request: ChatRequest, answer: Grammar | None) -> Grammar | None:
        """`answer` is that of one which is no call."""
        choice, functions = request.tool_choice, [tool.function for tool in request.tools]
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if choice == "none" or (choice == "auto" and not functions):
            return answer
        if not functions:
            raise Refusal("`tool_choice` asks for a function that is not in `tools`.", "tool_choice")
        before, between, after = self.form
        calls = [(before + function.name + between, _arguments_of(function), after) for function in functions]
        grammar = Grammar(calls=calls, is_single=isinstance(choice, Tool) or not request.parallel_tool_calls)
        return grammar | (answer or Grammar(trigger=self.form.trigger)) if choice == "auto" else grammar

    def _for_template(self, message: Message) -> dict[str, Any]:
        role, text = "system" if message.role == "developer" else message.role, message.text
        fields = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        if not self.knows_tools and role == "tool":
            return {"role": "user", "content": f"<tool_response>{text}</tool_response>"}
        if not self.knows_tools:
            calls = (
                self.form.written(call.function.name, call.function.arguments) for call in message.tool_calls
            )
            text = "\n".join(filter(None, [text, *calls]))
        elif message.tool_calls:
            fields["tool_calls"] = [
                _call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls
            ]
        return {"role": role, "content": text} | fields

    def _own_form(self) -> CallForm | None:
        function = {
            "name": "probed_tool",
            "description": "a",
            "parameters": {"type": "object", "properties": {}},
        }
        tools, question = [{"type": "function", "function": function}], {"role": "user", "content": "a"}
        answers = (
            {"content": "", "tool_calls": [_call("call00001", "probed_tool", '{"k": 1}')]},
            {"content": "\ue000"},
        )
        try:
            calling, plain = (
                self._rendered([question, {"role": "assistant"} | answer], tools, asks=False)
                for answer in answers
            )
        except RuntimeError:
            return None
        start, end = _shared_length(calling, plain), _shared_length(calling[::-1], plain[::-1])
        found = re.fullmatch(
            r'(.+?)probed_tool(.*?)\{"k": ?1\}(.*)', calling[start : len(calling) - end].strip(), re.S
        )
        return CallForm(*found.groups()) if found and "probed_tool" in plain else None

    def _rendered(self, messages: list[Any], tools: list[Any], *, asks: bool, **more: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, asks, tools=tools or None, **more))


def _call(number: str, name: str, arguments: str) -> dict[str, Any]:
    try:
        function = {"name": name, "arguments": json.loads(arguments or "{}", strict=False)}
    except (ValueError, RecursionError):
        raise Refusal("The `arguments` of a tool call must be JSON.", "messages") from None
    return {"id": number, "type": "function", "function": function}


def _arguments_of(function: Function) -> dict[str, Any]:
    if function.strict:
        require_heeded(function.parameters, "tools")
    return {"type": "object"} | (function.parameters or {"properties": {}, "additionalProperties": False})


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071

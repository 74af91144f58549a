"""A conversation as the model sees it, and which of its tokens the assistant wrote."""

import bisect
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ovbench.system.errors import InputError, summarize
from ovbench.text.conversations import Conversation, LeftOut
from ovbench.text.messages import Call, Turn

_END_OF_THOUGHT = "</think>"
_STAND_IN = "\ue000"
_PROBE_CALL = Call("probed_tool", '{"probed_key": 1}', "call00001")
_PROBE = Conversation((Turn("user", "a"), Turn("assistant", "", (_PROBE_CALL,))))

_Made = TypeVar("_Made")


class Refused(InputError):
    """The template cannot take this conversation. The message quotes none of it."""


class _CallForm(NamedTuple):
    """How a template wants a tool call."""

    has_object: bool  # For the arguments, rather than JSON text.
    no_content: str | None


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.left_out = LeftOut()
        self._remarks: dict[str, None] = {}

    def notes(self, file: str) -> list[str]:
        return [*self.left_out.notes(file), *self._remarks]

    def each(
        self, conversations: Iterable[Conversation], make: Callable[[Conversation], _Made]
    ) -> Iterator[_Made]:
        """Passes over those that the template refuses, unless that is all of them."""
        refusal, is_any = None, False
        for conversation in conversations:
            try:
                yield make(conversation)
                is_any = True
            except Refused as error:
                refusal = refusal or error
                self.left_out.add("turns that the model's chat template refuses", conversation.record)
        if refusal and not is_any:
            raise refusal

    def tokens(self, conversation: Conversation, *, asks: bool = False) -> np.ndarray:
        """With `asks`, they end where the assistant is to begin."""
        text = self._rendered(self._fitted(conversation), asks=asks)
        return np.array(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids, np.int64)

    def asking(self) -> tuple[int, ...]:
        """How it asks for an answer, which no finished conversation shows."""
        with contextlib.suppress(Refused):
            return tuple(self.tokens(Conversation(_PROBE.turns[:1]), asks=True).tolist())
        return ()

    def marked_tokens(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The mark is on each answer or call, and on the special token that ends it."""
        text = self._rendered(conversation := self._fitted(conversation))
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise InputError(
                "Its tokenizer cannot tell where a token lies. Add a tokenizer.json, or use --chat off."
            )
        tokens, (starts, ends) = encoded.input_ids, zip(*encoded.offset_mapping, strict=True)
        marks, special = np.zeros(len(tokens), bool), self._tokenizer.added_tokens_decoder
        for start, end in self._answers(conversation, text):
            first, after = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            ending = next(
                (at for at in range(after, len(tokens)) if text[starts[at] : ends[at]].strip()), None
            )
            # A call can end in a special token of its own, which differs from an answer's only in part.
            has_ended = tokens[after - 1] in special and text[end : ends[after - 1]].strip()
            marks[first : ending + 1 if ending and tokens[ending] in special and not has_ended else after] = (
                True
            )
        return np.array(tokens, np.int64), marks

    def _answers(self, conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """Where they stand. Templates trim an answer, and some drop its reasoning, or change earlier ones."""
        end = 0
        for index, turn in enumerate(conversation.turns):
            if not turn.is_answer:
                continue
            earlier = replace(conversation, turns=conversation.turns[:index])
            since = max(end, _shared_length(self._rendered(earlier, asks=True) if index else "", text))
            said = self._as_written(earlier, turn) if turn.calls else turn.content
            forms = (said.strip(), said.rpartition(_END_OF_THOUGHT)[2].strip())
            if (answer := next((form for form in forms if form and form in text[since:]), None)) is None:
                raise Refused(
                    f"The chat template rewrites an answer in record {conversation.record}, "
                    "which then cannot be found. Use --chat off."
                )
            start = text.index(answer, since)
            yield start, (end := start + len(answer))

    def _as_written(self, earlier: Conversation, turn: Turn) -> str:
        """A turn with calls: all in which its text differs from that of another answer."""
        real, other = (
            self._rendered(replace(earlier, turns=(*earlier.turns, last)))
            for last in (turn, Turn("assistant", _STAND_IN))
        )
        return real[_shared_length(real, other) : len(real) - _shared_length(real[::-1], other[::-1])]

    def _fitted(self, conversation: Conversation) -> Conversation:
        """To a template that knows no tools."""
        if conversation.tools and not self._shows_tools:
            self._remarks["The model's chat template leaves out the definitions of tools."] = None
        if not any(turn.calls for turn in conversation.turns) or self._call_form:
            return conversation
        self._remarks[
            "The model's chat template has no tool calls, so they stand in the answers as JSON."
        ] = None
        return replace(conversation, turns=tuple(Turn(turn.role, turn.text) for turn in conversation.turns))

    @functools.cached_property
    def _call_form(self) -> _CallForm | None:
        for form in itertools.starmap(_CallForm, itertools.product((True, False), ("", None))):
            with contextlib.suppress(Exception):
                text = self._tokenizer.apply_chat_template(_as_messages(_PROBE.turns, form), tokenize=False)
                if _PROBE_CALL.name in text and "probed_key" in text and "'probed_key'" not in text:
                    return form
        return None

    @functools.cached_property
    def _shows_tools(self) -> bool:
        function = {
            "name": _PROBE_CALL.name,
            "description": "a",
            "parameters": {"type": "object", "properties": {}},
        }
        tools = json.dumps([{"type": "function", "function": function}])
        with contextlib.suppress(Refused):
            return _PROBE_CALL.name in self._rendered(Conversation(_PROBE.turns[:1], tools), asks=True)
        return True

    def _rendered(self, conversation: Conversation, *, asks: bool = False) -> str:
        has_calls = any(turn.calls for turn in conversation.turns)
        messages = _as_messages(conversation.turns, self._call_form if has_calls else None)
        tools = json.loads(conversation.tools or "null")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=asks
                )
            )
        except Exception as error:
            cause = summarize(error)
            is_quoting = any(
                len(turn.content) > 8 and turn.content[:20] in cause for turn in conversation.turns
            )
            raise Refused(
                f"The model's chat template refuses record {conversation.record} "
                f"({type(error).__name__ if is_quoting else cause[:120]}). Mend its roles, or use --chat off."
            ) from None


def openai_messages(conversation: Conversation) -> dict[str, Any]:
    """The fields of a request that hold it."""
    tools = {"tools": json.loads(conversation.tools)} if conversation.tools else {}
    return {"messages": _as_messages(conversation.turns, _CallForm(False, None))} | tools


def _as_messages(turns: Sequence[Turn], form: _CallForm | None) -> list[dict[str, Any]]:
    names, messages = {call.id: call.name for turn in turns for call in turn.calls}, []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if turn.calls and form:
            message["content"] = turn.content or form.no_content
            message["tool_calls"] = [_as_tool_call(call, form) for call in turn.calls]
        if turn.call_id in names:
            message |= {"tool_call_id": turn.call_id, "name": names[turn.call_id]}
        messages.append(message)
    return messages


def _as_tool_call(call: Call, form: _CallForm) -> dict[str, Any]:
    arguments = json.loads(call.arguments) if form.has_object else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071

"""An answer in OpenAI's forms: whole, or as a stream of events."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from .model import Answer
from .protocol import ChatRequest


class Reply:
    def __init__(self, answer: Answer, model: str) -> None:
        self._answer, self._is_chat = answer, isinstance(answer.request, ChatRequest)
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    async def whole(self, pieces: AsyncIterator[str]) -> dict[str, Any]:
        answer, text = self._answer, "".join([piece async for piece in pieces])
        calling = {"content": text.strip() or None, "tool_calls": answer.calls} if answer.calls else {}
        message = {"role": "assistant", "content": text} | calling
        choice = _choice({"message": message} if self._is_chat else {"text": text}, answer.finish_reason)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [choice], "usage": answer.usage}

    async def events(self, pieces: AsyncIterator[str]) -> AsyncGenerator[bytes, None]:
        if self._is_chat:
            yield self._chunk({"role": "assistant", "content": ""})
        async for piece in pieces:
            if piece:
                yield self._chunk({"content": piece})

    def last_events(self) -> bytes:
        answer, options = self._answer, self._answer.request.stream_options
        ending = [self._chunk({"tool_calls": [{"index": at} | call]}) for at, call in enumerate(answer.calls)]
        ending.append(self._chunk({}, answer.finish_reason))
        ending += [self._event([], has_usage=True)] * options.include_usage
        return b"".join([*ending, b"data: [DONE]\n\n"])

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        said = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        always = self._answer.request.stream_options.continuous_usage_stats
        return self._event([_choice(said, finish_reason)], has_usage=always)

    def _event(self, choices: list[dict[str, Any]], *, has_usage: bool) -> bytes:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        usage = {"usage": self._answer.usage} if has_usage else {}
        return event(self._head | {"object": kind, "choices": choices} | usage)


def event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _choice(said: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0} | said | {"logprobs": None, "finish_reason": finish_reason}

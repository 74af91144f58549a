"""What one server understands, found out by a few short requests, and how its tokens are counted."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ovbench.engines.endpoint.client import KEY_VARIABLE, Client, Failed, Streamed
from ovbench.system.errors import InputError, OvbenchError, summarize
from ovbench.text.chat_tokens import openai_messages
from ovbench.text.conversations import Conversation
from ovbench.text.messages import Turn

CHAT, COMPLETIONS = "chat/completions", "completions"
_USAGE = {"stream_options": {"include_usage": True}}
_WAYS_TO_FIX_THE_LENGTH = (("ignore_eos", "min_tokens"), ("ignore_eos",), ("min_tokens",), ())
_NOT_UNDERSTOOD = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_NOT_THERE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


@dataclass(frozen=True)
class Dialect:
    client: Client
    model: str
    tokenizer: str | None
    route: str
    length_fields: tuple[str, ...]
    asks_for_usage: bool
    has_usage: bool = False

    def body(self, asked: Conversation, new_tokens: int) -> dict[str, Any]:
        prompt = (
            openai_messages(asked)
            if self.route == CHAT
            else {"prompt": "\n".join(turn.text for turn in asked.turns)}
        )
        fields = {"ignore_eos": True, "min_tokens": new_tokens}
        return (
            {"model": self.model, **prompt, "max_tokens": new_tokens, "temperature": 0}
            | {name: fields[name] for name in self.length_fields}
            | (_USAGE if self.asks_for_usage else {})
        )

    def counts(self, asked: Conversation, streamed: Streamed) -> tuple[int, int]:
        """The tokens of the prompt and of the answer. A chunk may hold any number, so those never count."""
        if len(streamed.usage) == 2:
            return streamed.usage["prompt_tokens"], streamed.usage["completion_tokens"]
        if not self.tokenizer:
            raise Failed("The answer had no `usage`. Give --tokenizer.")
        return sum(self.tokens_in(turn.text) for turn in asked.turns), self.tokens_in(streamed.text)

    def tokens_in(self, text: str) -> int:
        assert self.tokenizer
        return len(load_counter(self.tokenizer).encode(text, add_special_tokens=False))

    def prompt_tokens(self, text: str) -> int:
        """With what the server puts around it, if it tells."""
        return self.try_out(text).usage["prompt_tokens"] if self.has_usage else self.tokens_in(text)

    def try_out(self, text: str) -> Streamed:
        body = self.body(Conversation((Turn("user", text),)), 1)
        return self.client.start(self.client.stream(self.route, body)).result()


def find_dialect(client: Client, model: str, tokenizer: str | None, routes: tuple[str, ...]) -> Dialect:
    refusals = []
    for route in routes:
        for dialect in _candidates(Dialect(client, model, tokenizer, route, (), False)):
            try:
                has_usage = len(dialect.try_out("Hello").usage) == 2
            except Failed as failure:
                refusals.append(failure)
                if failure.status in _NOT_UNDERSTOOD:
                    continue
                if failure.status in _NOT_THERE:
                    break
                raise OvbenchError(explained(client.url, failure)) from None
            if not (has_usage or tokenizer):
                raise OvbenchError(
                    f"{client.url} streams no `usage`, so its tokens cannot be counted. "
                    "Give --tokenizer, with the model's folder or Hub id."
                )
            return replace(dialect, has_usage=has_usage)
    raise OvbenchError(explained(client.url, refusals[0]))


def explained(url: str, failure: Failed) -> str:
    """For a request that held none of the user's text."""
    remedies: dict[int | None, str] = {
        HTTPStatus.UNAUTHORIZED: f"Set {KEY_VARIABLE} to its key.",
        HTTPStatus.FORBIDDEN: f"Set {KEY_VARIABLE} to a key that it allows.",
        HTTPStatus.NOT_FOUND: "Check --served-model, and that the URL ends in /v1.",
    }
    remedy = remedies.get(failure.status, "Check the URL, and that the server is ready.")
    return " ".join(filter(None, [f"{url}: {failure}", failure.said, remedy]))


@functools.cache
def load_counter(reference: str) -> Any:
    from tokenizers import Tokenizer

    from ovbench.system import hub_access

    path = Path(reference).expanduser()
    if not path.exists():
        with hub_access.explained(reference):
            path = hub_access.newest_file(reference, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:
        raise InputError(
            f"--tokenizer {reference}: {summarize(error)}. Give a tokenizer.json, its folder or a Hub id."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _candidates(plain: Dialect) -> Iterator[Dialect]:
    for asks_for_usage, fields in itertools.product((True, False), _WAYS_TO_FIX_THE_LENGTH):
        yield replace(plain, length_fields=fields, asks_for_usage=asks_for_usage)

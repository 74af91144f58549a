"""A conversation as the model sees it, and which of its tokens the assistant wrote."""

import bisect
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ovbench.errors import InputError, summarize
from ovbench.sources.conversations import Conversation

_END_OF_THOUGHT = "</think>"


def chat_tokens(conversation: Conversation, tokenizer: Any, *, asks: bool = False) -> np.ndarray:
    """With `asks`, they end where the assistant is to begin."""
    text = _rendered(conversation, tokenizer, asks=asks)
    return np.array(tokenizer(text, add_special_tokens=False, verbose=False).input_ids, np.int64)


def marked_tokens(conversation: Conversation, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mark is on each answer, and on the special token that ends it."""
    text = _rendered(conversation, tokenizer)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise InputError(
            "Its tokenizer cannot tell where a token lies. Add a tokenizer.json, or use --chat off."
        )
    tokens, (starts, ends) = encoded.input_ids, zip(*encoded.offset_mapping, strict=True)
    marks, special = np.zeros(len(tokens), bool), tokenizer.added_tokens_decoder
    for start, end in _answers(conversation, text, tokenizer):
        first, after = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        ending = next((at for at in range(after, len(tokens)) if text[starts[at] : ends[at]].strip()), None)
        marks[first : ending + 1 if ending is not None and tokens[ending] in special else after] = True
    return np.array(tokens, np.int64), marks


def _answers(conversation: Conversation, text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Where they stand. Templates trim an answer, and some drop its reasoning, or change earlier turns."""
    end = 0
    for index, turn in enumerate(conversation):
        if turn.role != "assistant" or not turn.content.strip():
            continue
        before = _rendered(conversation[:index], tokenizer, asks=True) if index else ""
        since = max(end, len(os.path.commonprefix([before, text])))  # noqa: RUF071
        forms = (turn.content.strip(), turn.content.rpartition(_END_OF_THOUGHT)[2].strip())
        if (answer := next((form for form in forms if form in text[since:]), None)) is None:
            raise InputError(
                "The chat template rewrites an answer, which then cannot be found. Use --chat off."
            )
        start = text.index(answer, since)
        yield start, (end := start + len(answer))


def _rendered(conversation: Conversation, tokenizer: Any, *, asks: bool = False) -> str:
    messages = [turn._asdict() for turn in conversation]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks))
    except Exception as error:
        opening = next((turn.content for turn in conversation if turn.role == "user"), "")
        raise InputError(
            f"The model's chat template refuses the conversation that begins {opening[:40]!r} "
            f"({summarize(error)[:120]}). Mend its roles, or use --chat off."
        ) from None

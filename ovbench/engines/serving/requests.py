"""A file's prompts as tokens, each with the length of its answer."""

import functools
import random
import statistics
from pathlib import Path
from typing import NamedTuple

from ovbench.engines.serving.traffic import Ask
from ovbench.models.config import context_limit
from ovbench.results.schema import Note
from ovbench.system.child import call_in_child
from ovbench.system.files import read_json_object
from ovbench.system.model_files import description_checksums
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.chats import Chat, has_template, require_template
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import require_in_vocabulary
from ovbench.text.prompts import Prompts
from ovbench.text.tokenizer import load_tokenizer, without_torch


class Requests(NamedTuple):
    asks: list[Ask]
    notes: list[Note]


_made: dict[object, Requests] = {}


def requests_for(
    folder: Path, vocabulary: int | None, prompts: Prompts, new_tokens: int | None, chat: Chat, trusted: bool
) -> Requests:
    """`folder` has the config and the tokenizer. Artifacts with one tokenizer get the very same."""
    if chat == "on":
        require_template(folder, folder.name)
    config = read_json_object(folder / "config.json") if (folder / "config.json").exists() else {}
    settings = (new_tokens, chat != "off" and has_template(folder), context_limit(config), vocabulary)
    if (key := (prompts.label, *settings, *description_checksums(folder).items())) not in _made:
        _made[key] = call_in_child(without_torch(_tokenize, trusted), folder, trusted, prompts, *settings)
    return _made[key]


def _tokenize(
    folder: Path,
    trusted: bool,
    prompts: Prompts,
    new_tokens: int | None,
    templated: bool,
    limit: int | None,
    vocabulary: int | None,
) -> Requests:
    import numpy as np

    tokenizer = load_tokenizer(folder, trusted)
    encode = functools.partial(tokenizer, verbose=False)
    answers = [len(encode(prompt.answer, add_special_tokens=False).input_ids) for prompt in prompts.prompts]
    usual = new_tokens or round(statistics.median(filter(None, answers)))
    chat, asks, cut = ChatFormat(tokenizer), [], 0
    answer_to = {id(prompt.asked): answer for prompt, answer in zip(prompts.prompts, answers, strict=True)}

    def tokenized(asked: Conversation) -> tuple[np.ndarray, int]:
        plain = "\n".join(turn.text for turn in asked.turns)
        tokens = chat.tokens(asked, asks=True) if templated else np.array(encode(plain).input_ids)
        return tokens, answer_to[id(asked)]

    for tokens, answer in chat.each((prompt.asked for prompt in prompts.prompts), tokenized):
        require_in_vocabulary(tokens, vocabulary)
        wanted = new_tokens or answer or usual
        if limit and len(tokens) + wanted > limit:
            wanted = min(wanted, max(limit - len(tokens), limit // 2))
            tokens, cut = tokens[wanted - limit :], cut + 1
        asks.append(Ask(tokens.tolist(), wanted))
    random.Random(0).shuffle(asks)  # A run takes only the first, and files are often sorted.
    template = "with the model's chat template" if templated else "without a chat template"
    lengths = f"{new_tokens} new tokens" if new_tokens else "as many new tokens as its answer has"
    method = f"The requests are {len(asks):,} prompts of {prompts.label}, {template}, each for {lengths}."
    notes = []
    if not new_tokens and (missing := answers.count(0)):
        notes.append(f"Prompts without an answer ({missing:,}) got the median length, {usual} tokens.")
    if cut:
        notes.append(f"Requests that are too long for the model ({cut:,}) were cut to its {limit:,} tokens.")
    notes += [*prompts.notes, *chat.notes(prompts.label)]
    return Requests(asks, [Note(text=method, kind="method"), *(Note(text=text) for text in notes)])

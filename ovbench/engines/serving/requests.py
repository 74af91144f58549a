"""A file's prompts as tokens, each with the length of its answer."""

import functools
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbench.engines.serving.conversations import TokenTurn
from ovbench.models.config import context_limit
from ovbench.results.schema import Note
from ovbench.system.child import call_in_child
from ovbench.system.files import read_json_object
from ovbench.system.model_files import description_checksums
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.chats import Chat, has_template, require_template
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import require_in_vocabulary
from ovbench.text.openings import shared_length
from ovbench.text.prompts import Prompts, with_first_words
from ovbench.text.tokenizer import load_tokenizer, without_torch


class Reading(NamedTuple):
    new_tokens: int | None
    chat: Chat
    by_turns: bool  # Otherwise a chat is one request, for its last answer.
    trust_remote_code: bool


class Requests(NamedTuple):
    turns: list[TokenTurn]
    notes: list[Note]


_made: dict[object, Requests] = {}


def requests_for(folder: Path, vocabulary: int | None, prompts: Prompts, reading: Reading) -> Requests:
    """`folder` has the config and the tokenizer. Artifacts with one tokenizer get the very same."""
    if reading.chat == "on":
        require_template(folder, folder.name)
    config = read_json_object(folder / "config.json") if (folder / "config.json").exists() else {}
    settings = (reading, reading.chat != "off" and has_template(folder), context_limit(config), vocabulary)
    if (key := (prompts.label, *settings, *description_checksums(folder).items())) not in _made:
        tokenize = without_torch(_tokenize, reading.trust_remote_code)
        _made[key] = call_in_child(tokenize, folder, prompts, *settings)
    return _made[key]


def described(prompts: Prompts, count: int, reading: Reading) -> str:
    what = "chats of {}, turn by turn" if reading.by_turns else "prompts of {}"
    lengths = (
        f"{reading.new_tokens} new tokens" if reading.new_tokens else "as many new tokens as its answer has"
    )
    return f"The requests are {count:,} {what.format(prompts.label)}, each for {lengths}"


def _tokenize(
    folder: Path,
    prompts: Prompts,
    reading: Reading,
    templated: bool,
    limit: int | None,
    vocabulary: int | None,
) -> Requests:
    tokenizer, chats = load_tokenizer(folder, reading.trust_remote_code), prompts.to_serve(reading.by_turns)
    encode, chat = functools.partial(tokenizer, verbose=False), ChatFormat(tokenizer)
    texts = [prompt.answer for turns in chats for prompt in turns]
    lengths = {text: len(encode(text, add_special_tokens=False).input_ids) for text in texts}
    usual = reading.new_tokens or round(statistics.median(filter(None, map(lengths.get, texts))))
    turns_of, cut = {id(turns[-1].asked): turns for turns in chats}, 0

    def tokens_of(asked: Conversation) -> np.ndarray:
        plain = "\n".join(turn.text for turn in asked.turns)
        return chat.tokens(asked, asks=True) if templated else np.array(encode(plain).input_ids)

    def tokenized(last: Conversation) -> list[TokenTurn]:
        nonlocal cut
        made, earlier, last_answer = list[TokenTurn](), np.empty(0), 0
        for number, (asked, answer) in enumerate(turns_of[id(last)]):
            require_in_vocabulary(tokens := tokens_of(asked), vocabulary)
            wanted = reading.new_tokens or lengths[answer] or usual
            if not number:
                opening = shared_length(tokens, tokens_of(with_first_words(asked, "\ue000")))
            if limit and len(tokens) + wanted > limit:
                wanted = min(wanted, max(limit - len(tokens), limit // 2))
                tokens, opening, cut = tokens[wanted - limit :], 0, cut + 1
            goes_on = shared_length(earlier, tokens) == len(earlier) < len(tokens) - last_answer
            made.append(TokenTurn(tokens.tolist(), wanted, opening, number, last_answer * goes_on))
            earlier, last_answer = tokens, lengths[answer]
        return made

    made = list(chat.each((turns[-1].asked for turns in chats), tokenized))
    template = "with the model's chat template" if templated else "without a chat template"
    notes = []
    if not reading.new_tokens and (missing := texts.count("")):
        notes.append(f"Prompts without an answer ({missing:,}) got the median length, {usual} tokens.")
    if cut:
        notes.append(f"Requests that are too long for the model ({cut:,}) were cut to its {limit:,} tokens.")
    notes += [*prompts.notes, *chat.notes(prompts.label)]
    method = Note(text=f"{described(prompts, len(made), reading)}, {template}.", kind="method")
    return Requests(
        [turn for turns in made for turn in turns], [method, *(Note(text=text) for text in notes)]
    )

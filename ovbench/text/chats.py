"""When a file is read as chats, and how one file is shared between calibration and scoring."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ovbench.system.console import say, warn
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object
from ovbench.system.model_files import TEMPLATE_FILE
from ovbench.system.tables import is_table
from ovbench.text.conversations import NO_ANSWER, Conversation, LeftOut, has_roles, read_conversations
from ovbench.text.corpus import CALIBRATION_CHARACTERS, Text, load_text
from ovbench.text.documents import split_column

Chat = Literal["auto", "on", "off"]
Part = Literal["chats", "calibration-chats", "held-out-chats"]

_HELD_OUT_OF = 4


def load_chats(reference: str | Path | None, chat: Chat, part: Part, kept: int) -> Text | None:
    """None when it is to be read as plain text. Its `content` is what the assistant says."""
    path, column = split_column(reference or "")
    is_read = has_roles(path, column) if chat == "auto" else chat == "on" and is_table(path)
    digest, beginning, size, answered, left_out = hashlib.sha256(), [], 0, 0, LeftOut()
    for conversation in read_conversations(path, column, left_out) if is_read else ():
        if not any(turn.is_answer for turn in conversation.turns):
            left_out.add(NO_ANSWER, conversation.record)
            continue
        answered += 1
        if part == "chats" or _is_held_out(conversation) == (part == "held-out-chats"):
            digest.update(spelt := json.dumps(conversation.identity()).encode())
            if size < kept:
                beginning.append(conversation)
                size += len(spelt)
    if not is_read and chat != "on":
        return None
    if not answered:
        raise InputError(
            f"Reading chats needs conversations with answers, and {reference or 'WikiText-2'} has none. "
            "Give records with `messages`, or `prompt` and `response`, or read it as text with --chat off. "
            + " ".join(left_out.notes(path.name))
        )
    notes = tuple(left_out.notes(path.name))
    return Text(f"{path.name}:{part}", answers_in(beginning), digest.hexdigest(), tuple(beginning), notes)


def names_held_out_chats(text_name: str) -> bool:
    return text_name.endswith(":held-out-chats")


def answers_in(conversations: Sequence[Conversation]) -> str:
    return "\n".join(turn.text for chat in conversations for turn in chat.turns if turn.role == "assistant")


def calibration_text(reference: str | Path | None, chat: Chat, tokenizer_folder: Path) -> Text:
    chats = load_chats(reference, chat, "calibration-chats", CALIBRATION_CHARACTERS)
    if not chats or not can_chat(tokenizer_folder, chat, "The model"):
        return load_text(reference, "calibration")
    if not chats.conversations:
        raise InputError(f"{reference} has too few conversations to calibrate on. Give more.")
    say(
        f"Calibrating on the chats in {reference}, with the model's template. "
        f"About one in {_HELD_OUT_OF} is held out for scoring."
    )
    for note in chats.notes:
        warn(note)
    return chats


def calibration_hashes(reference: str | Path, chat: Chat) -> set[str]:
    """Those that a variant can have which was calibrated as asked. `auto` takes either reading."""
    chats = load_chats(reference, chat, "calibration-chats", 0)
    plain = None if chat == "on" else load_text(reference, "calibration", 1 << 16)
    return {text.sha256 for text in (chats, plain) if text}


def has_template(tokenizer_folder: Path) -> bool:
    settings = tokenizer_folder / "tokenizer_config.json"
    return (tokenizer_folder / TEMPLATE_FILE).exists() or bool(
        settings.exists() and read_json_object(settings).get("chat_template")
    )


def require_template(tokenizer_folder: Path, name: str) -> None:
    if not has_template(tokenizer_folder):
        raise InputError(
            f"{_no_template(tokenizer_folder, name)}. Use its instruction-tuned checkpoint, or --chat off."
        )


def can_chat(tokenizer_folder: Path, chat: Chat, name: str) -> bool:
    """Says why not."""
    if chat == "on":
        require_template(tokenizer_folder, name)
    if not (can := has_template(tokenizer_folder)):
        warn(
            f"{_no_template(tokenizer_folder, name)}, so the chats are read as plain text, "
            "without their roles."
        )
    return can


def _no_template(tokenizer_folder: Path, name: str) -> str:
    return f"{name} has no chat template" + " that ovbench can apply" * tokenizer_folder.is_file()


def _is_held_out(conversation: Conversation) -> bool:
    """By what the user says, so that two answers to one question stay on one side."""
    asked = "\n".join(turn.content for turn in conversation.turns if turn.role == "user")
    return zlib.crc32(asked.encode()) % _HELD_OUT_OF == 0

"""The settings that follow from the user's chats, where none were given."""

import itertools
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovbench.compression.settings import Building
from ovbench.models.attention import reuses_prefixes
from ovbench.models.config import context_limit
from ovbench.models.source import Source
from ovbench.system.child import call_in_child
from ovbench.system.model_files import has_tokenizer
from ovbench.text.builtin import is_builtin
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.chats import has_template, load_chats
from ovbench.text.corpus import CALIBRATION_CHARACTERS, Text
from ovbench.text.openings import by_opening
from ovbench.text.tokenizer import load_tokenizer, without_torch

_MOST_CHATS = 512


class Traffic(NamedTuple):
    """Medians over the answers, in tokens."""

    prompt: int
    answer: int
    shared: int  # Of a prompt's beginning, with other chats.


def traffic_of(data: str | Path, building: Building, source: Source) -> Traffic | None:
    """None unless they are chats that the model can read as such."""
    folder = source.folder
    if is_builtin(data) or not (folder and has_tokenizer(folder) and has_template(folder)):
        return None
    if not (chats := load_chats(data, building.chat, "chats", CALIBRATION_CHARACTERS)):
        return None
    trusted = building.trust_remote_code
    found = call_in_child(without_torch(_measure, trusted), chats, folder, trusted)
    limit = context_limit(source.config) or found.prompt + found.answer
    answer = min(found.answer, max(limit - found.prompt, limit // 2))
    return found._replace(prompt=min(found.prompt, limit - answer), answer=answer)


def settings_for(
    traffic: Traffic, keywords: Mapping[str, Any], building: Building, source: Source
) -> dict[str, Any]:
    data, settings = keywords["data"], dict[str, Any]()
    to_calibrate = load_chats(data, building.chat, "calibration-chats", 1)
    to_score = load_chats(data, building.chat, "held-out-chats", 1)
    if not building.calibration and all(part and part.conversations for part in (to_calibrate, to_score)):
        settings |= {"calibration": data, "calibration_is_implied": True}
    if keywords["workload"] != "serve":
        settings |= {"context": traffic.prompt, "new_tokens": traffic.answer}
    elif not keywords.keys() & {"context", "prompts"}:
        settings |= {
            "prompts": str(data),
            "prefix_caching": bool(traffic.shared) and reuses_prefixes(source.config),
        }
    return settings


def _measure(chats: Text, folder: Path, trust_remote_code: bool) -> Traffic:
    chat = ChatFormat(load_tokenizer(folder, trust_remote_code))
    spread = chats.conversations[:: -(-len(chats.conversations) // _MOST_CHATS)]
    marked = list(chat.each(spread, chat.marked_tokens))
    edges = (np.flatnonzero(np.diff(marks, prepend=False, append=False)) for _, marks in marked)
    starts, ends = np.concatenate(list(edges)).reshape(-1, 2).T
    groups = by_opening([tokens[: marks.argmax()] for tokens, marks in marked])
    shared = itertools.chain(*([length] * len(members) for length, members in groups))
    prompt, answer = (max(2, round(float(np.median(lengths)))) for lengths in (starts, ends - starts))
    return Traffic(prompt, answer, round(statistics.median(shared)))

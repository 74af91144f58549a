"""What a reader would notice in an answer."""

import json
import re
from collections.abc import Sequence

import numpy as np

_LEAST_REPEATS, _LEAST_LOOP_TOKENS = 3, 24
_JSON_START = re.compile(r"\[\s*[{\"]|\{")


def loops(tokens: Sequence[int]) -> bool:
    """Whether a passage stands three times in a row, over at least 24 tokens."""
    array = np.asarray(tokens)
    for period in range(1, len(array) // _LEAST_REPEATS + 1):
        needed = max(_LEAST_REPEATS * period, _LEAST_LOOP_TOKENS) - period
        if b"\1" * needed in (array[period:] == array[:-period]).tobytes():
            return True
    return False


def has_sound_json(text: str) -> bool:
    """Whether it has an object or a list, and all of them parse. A tool call is such an object."""
    end = 0
    while start := _JSON_START.search(text, end):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            return False
    return end > 0

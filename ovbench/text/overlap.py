"""Tells how much of one text stands in another, from a small sketch of that other."""

import heapq
import zlib
from collections.abc import Iterator

TELLING_SHARE = 0.05
_WORDS = 12
_SKETCH_SIZE = 2048


def sketch(text: str) -> str:
    """The smallest hashes of its runs of words. The text cannot be read from them."""
    return "".join(f"{value:08x}" for value in heapq.nsmallest(_SKETCH_SIZE, set(_hashes(text))))


def share_in(sketched: str, text: str) -> float:
    """Estimated on the runs of `text` whose hashes are small enough to be in the sketch."""
    known = {int(sketched[at : at + 8], 16) for at in range(0, len(sketched), 8)}
    largest = max(known) if len(known) == _SKETCH_SIZE else 1 << 32
    testable = {value for value in _hashes(text) if value <= largest}
    return len(testable & known) / len(testable) if testable else 0.0


def shares_any(sketched: str, text: str) -> bool:
    """More than a stock phrase."""
    return share_in(sketched, text) >= TELLING_SHARE


def _hashes(text: str) -> Iterator[int]:
    words = text.lower().split()
    return (
        zlib.crc32(" ".join(words[at : at + _WORDS]).encode(errors="replace"))
        for at in range(len(words) - _WORDS + 1)
    )

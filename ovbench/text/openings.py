"""What many chats have in common, such as a system prompt."""

from collections.abc import Sequence

import numpy as np

LEAST_SHARED = 32  # Tokens. Fewer are a template's own, or a stock phrase.
_MOST_REPEATED_SHARE = 1 / 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if differing.size else length


def by_opening(rows: Sequence[np.ndarray]) -> list[tuple[int, list[int]]]:
    """The indexes of the rows in groups, each with the length of the beginning that it shares."""
    groups: list[tuple[int, list[int]]] = []
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        length, members = groups[-1] if groups else (0, [index])
        shared = min(length, shared_length(rows[members[0]], rows[index]))
        if shared >= LEAST_SHARED:
            groups[-1] = (shared, [*members, index])
        else:
            groups.append((len(rows[index]), [index]))
    alone = [members[0] for _, members in groups if len(members) == 1]
    return [group for group in groups if len(group[1]) > 1] + [(0, alone)] * bool(alone)


def without_repeats(tokens: np.ndarray) -> np.ndarray:
    """A passage that recurs stays once, and such passages make at most a quarter of what is left."""
    if (count := len(tokens) - LEAST_SHARED + 1) < 2:
        return tokens
    hashes = np.zeros(count, np.uint64)
    for shift in range(LEAST_SHARED):
        hashes = hashes * _MIXER + tokens[shift : shift + count].astype(np.uint64)
    _, firsts, kinds, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_again = _covered(firsts[kinds] != np.arange(count))
    recurs = _covered(counts[kinds] > 2) & ~is_again  # Twice is a chat that was logged again as it grew.
    others = len(tokens) - is_again.sum() - recurs.sum()
    allowed = others * _MOST_REPEATED_SHARE / (1 - _MOST_REPEATED_SHARE)
    return tokens[~(is_again | (recurs & (recurs.cumsum() > allowed)))]


def _covered(starts: np.ndarray) -> np.ndarray:
    """The tokens of the runs that start there."""
    return np.convolve(starts, np.ones(LEAST_SHARED, bool))

"""An answer's text as its tokens come: whole characters, and nothing that may yet become a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4  # A token's text depends on those before it, as where a space begins a word.
_MOST_WAITING = 8


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode, self._read, self._waiting = decode, list(before[-_CONTEXT_TOKENS:]), list[int]()

    def add(self, tokens: Sequence[int], *, is_last: bool = False) -> str:
        self._waiting += tokens
        if not self._waiting:
            return ""
        whole = self._decode(self._read + self._waiting)
        if whole.endswith("\ufffd") and not is_last and len(self._waiting) < _MOST_WAITING:
            return ""
        # Not in one batch with the other, whose padding may be a token with a text.
        text = whole[len(self._decode(self._read)) if self._read else 0 :]
        self._read, self._waiting = self._waiting if text else self._read, []
        return text


class Cutter:
    """Passes text on up to the first of its marks, and keeps the rest."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks, self.held, self.has_cut = marks, "", False

    def add(self, text: str, *, is_last: bool = False) -> str:
        self.held += text
        if self.has_cut:
            return ""
        held = self.held
        if places := [(at + len(mark), at) for mark in self._marks if (at := held.find(mark)) >= 0]:
            (_, free), self.has_cut = min(places), True
        else:
            starts = range(
                max(0, len(held) - max(map(len, self._marks), default=0)), 0 if is_last else len(held)
            )
            free = next(
                (at for at in starts if any(mark.startswith(held[at:]) for mark in self._marks)), len(held)
            )
        self.held = held[free:]
        return held[:free]

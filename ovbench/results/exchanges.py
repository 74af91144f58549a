"""What the source and a variant said to one prompt. It quotes the user's text, so no result file holds it."""

from typing import NamedTuple

LOOPS, UNENDED, BROKEN_JSON = "loops", "never ends", "broken JSON"
TO_WRONG, TO_RIGHT = "right to wrong", "wrong to right"


class Asked(NamedTuple):
    number: int
    prompt: str  # The last turn.
    earlier: tuple[tuple[str, str], ...] = ()  # The role and the text of each turn before it.
    task: str | None = None  # This and the next are of a task's question.
    expected: str | None = None


class Said(NamedTuple):
    text: str
    marks: tuple[str, ...] = ()  # Its faults, or how it flipped.


class Exchange(NamedTuple):
    asked: Asked
    source: Said
    variant: Said

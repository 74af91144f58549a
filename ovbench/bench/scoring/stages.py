"""Scoring in stages, which stops once a variant is clearly within or past its budget."""

from ovbench.bench.scoring.windows import Windows
from ovbench.results.budget import text_checks, verdict_of
from ovbench.results.schema import Quality

LEAST_WINDOWS = 4  # Of each kind, that may decide.
LEAST_WINDOWS_OF_FLOATS = 2  # Those hardly differ from the source.
_TOKENS_FOR_A_WINDOW = 256  # Of chats, whose answers may be a few words.
_STRIDES = (8, 4, 2, 1)  # So each stage is spread over the whole text.


def stages_of(windows: Windows, least: int = LEAST_WINDOWS) -> list[tuple[int, ...]]:
    """The windows that have been scored after each."""
    kinds: dict[str, list[int]] = {}
    tokens = least * _TOKENS_FOR_A_WINDOW * bool(windows.text.conversations)
    for index, kind in enumerate(windows.kinds or [""] * len(windows)):
        kinds.setdefault(kind, []).append(index)

    def spread(members: list[int], widest: int) -> list[int]:
        parts = (members[::stride] for stride in _STRIDES if stride <= widest)
        return next(
            (part for part in parts if len(part) >= least and windows.counts[part].sum() >= tokens), members
        )

    stages = (
        tuple(at for members in kinds.values() for at in spread(members, widest)) for widest in _STRIDES
    )
    return list(dict.fromkeys(stages))


def is_settled(so_far: Quality) -> bool:
    return verdict_of(text_checks(so_far, so_far.reference_losses)) is not None

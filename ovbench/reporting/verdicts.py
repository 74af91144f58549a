"""Why a variant is past its budget, or not known to be within it, in words."""

from collections.abc import Iterator

from ovbench.reporting.columns import change, nats
from ovbench.results.budget import Check, checks_in
from ovbench.results.fields import Row, known
from ovbench.system.console import counted
from ovbench.text.chats import names_held_out_chats

_FAULTS = {
    "looping_answers": ("loops", "loop"),
    "unended_answers": ("never ends", "never end"),
    "broken_json_answers": ("has broken JSON", "have broken JSON"),
}


def deciding_check(row: Row) -> Check | None:
    """The one that is furthest past its limit, or else the one that is hardest to tell."""
    checks = [check for check in checks_in(row) if not check.is_within]

    def gravity(check: Check) -> tuple[bool, float]:
        if check.is_within is False:
            return True, known(check.value) / max(1e-9, known(check.limit))
        return False, (check.size_needed or float("inf")) / max(1, check.size)

    return max(checks, key=gravity, default=None)


def finding(check: Check) -> str:
    """A clause, such as `its KL divergence on code is 0.071, and the limit is 0.049`."""
    if check.measure == "answers":
        more = round(known(check.value) * check.size)
        return f"of {check.size} answers, it has {more} more with a fault than the original model"
    name = {"perplexity": "its perplexity", "kl": "its KL divergence", "task": "its drop"}[check.measure]
    name += f" on {check.of}" * bool(check.of)
    if check.value is None:
        return (
            f"{name} could not be compared with the original model's"
            if check.measure != "kl"
            else f"{name} could not be measured"
        )
    shown = nats if check.measure == "kl" else change
    has_interval = check.low is not None and check.low != check.high
    interval = f" ({shown(known(check.low))} to {shown(known(check.high))})" if has_interval else ""
    return f"{name} is {shown(check.value)}{interval}, and the limit is {shown(known(check.limit))}"


def what_would_tell(check: Check, row: Row) -> str:
    needed = check.size_needed
    if check.value is None:
        return ""
    if needed is None:
        return "One window gives no interval, so it needs at least 4." if check.low is None else ""
    rounded = f"{float(f'{needed:.2g}'):,.0f}"
    if check.measure == "task":
        return f"About {rounded} questions would tell, where it has {check.size:,}."
    told = f"About {rounded} scored tokens would tell, where it has {check.size:,}"
    if row.planned_windows:
        return (
            f"{told}. --windows {row.planned_windows // len(row.by_text or [None])} scores all of the text."
        )
    if row.by_text:
        return f"{told}. Give your own text with --data."
    windows = -(-known(row.windows) * needed // check.size)
    if row.chat and names_held_out_chats(known(row.text)):
        return f"{told}. Give --windows {windows} and about {4 * windows:,} chats, as one in four is scored."
    return f"{told}. Give --windows {windows}{', and as many chats' * bool(row.chat)}."


def why_not_within(row: Row) -> str:
    if not (check := deciding_check(row)):
        return "it lacks a score."
    return f"{finding(check)}. {what_would_tell(check, row) if check.is_within is None else ''}".rstrip()


def of_answers(row: Row) -> Iterator[str]:
    """Clauses."""
    yield f"{row.same_answers} of {counted(known(row.answers), 'answer')} equal the original model's"
    counts = {words: count for key, words in _FAULTS.items() if (count := row.get(key))}
    yield from (f"{count} {words[count > 1]}" for words, count in counts.items())
    yield from ["none has a new loop, an endless text or broken JSON"] * (not counts)

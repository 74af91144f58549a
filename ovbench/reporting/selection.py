"""Filters, sorts and prices rows."""

import fnmatch
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from ovbench.results.fields import FIELDS, Row, known
from ovbench.results.schema import REMOTE
from ovbench.system.console import warn
from ovbench.system.errors import InputError, require_choice

_CONDITION = re.compile(r"\s*(\w+)\s*(!=|<=|>=|==?|<|>)\s*(.*?)\s*")
_HOURS_A_MONTH = 730
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def row_key(given: str) -> str:
    return require_choice("row key", given, FIELDS)


def filtered(rows: Sequence[Row], conditions: Sequence[str]) -> list[Row]:
    tests = [_test(condition) for condition in conditions]
    kept = [row for row in rows if all(test(row) for test in tests)]
    if not kept:
        raise InputError(f"None of the {len(rows):,} rows has {' and '.join(conditions)}. Loosen --filter.")
    return kept


def ordered(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """`-key` puts the largest first. Rows without the value come last."""
    rows = list(rows)
    for given in reversed(keys):
        key = row_key(given.lstrip("-"))
        known = [row for row in rows if isinstance(row.get(key), str | int | float)]
        known.sort(
            key=lambda row: (isinstance(row.get(key), str), row.get(key)), reverse=given.startswith("-")
        )
        rows = known + [row for row in rows if not isinstance(row.get(key), str | int | float)]
    return rows


def read_prices(prices: str | float | Sequence[str] | None) -> dict[str, float]:
    """Each is `NAME=AMOUNT`, for the machines or GPUs whose name holds NAME, or an amount for all others."""
    amounts = {}
    for price in [str(prices)] if isinstance(prices, str | int | float) else prices or ():
        name, _, amount = price.rpartition("=")
        if not re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", amount.strip()):
            raise InputError(
                f"--price {price}: write the price of an hour as MACHINE=AMOUNT, such as A10G=1.01."
            )
        amounts[name.strip().lower()] = float(amount.strip().lstrip("$"))
    return amounts


def add_costs(rows: Sequence[Row], amounts: dict[str, float]) -> None:
    unused = set(amounts)
    for row in rows:
        # A GPU's name comes first, and then the longest, so that its host's CPU does not claim its rows.
        places = [
            text.lower() for text in (row.variant * (row.device == REMOTE), row.gpu, row.machine) if text
        ] or [""]
        matches = [
            (-index, len(name), name)
            for index, text in enumerate(places)
            for name in amounts
            if name and name in text
        ]
        name = max(matches)[2] if matches else ""
        unused.discard(name)
        if name in amounts and row.tokens_per_s:
            row.cost_per_million_tokens = amounts[name] / 3600 / row.tokens_per_s * 1e6
        if name in amounts and row.machines:
            row.cost_per_month = amounts[name] * _HOURS_A_MONTH * row.machines
    for name in sorted(unused - {""}):
        warn(f"--price {name}: no row's machine or GPU has that in its name.")


def _test(condition: str) -> Callable[[Row], bool]:
    match = _CONDITION.fullmatch(condition)
    if not match:
        raise InputError(f"--filter {condition}: write KEY=VALUE, or compare with !=, <, <=, > or >=.")
    key, relation, wanted = match.groups()
    key = row_key(key)
    if relation in _ORDERINGS:
        try:
            bound = float(wanted)
        except ValueError:
            raise InputError(f"--filter {condition}: {relation} compares with a number.") from None
        return lambda row: isinstance(row.get(key), int | float) and _ORDERINGS[relation](row.get(key), bound)
    patterns = [wanted.lower(), *(pattern.strip().lower() for pattern in wanted.split(","))]

    def equals(row: Row) -> bool:
        text = (
            "null"
            if row.get(key) is None
            else f"{row.get(key):g}"
            if isinstance(row.get(key), float)
            else str(row.get(key)).lower()
        )
        return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for pattern in patterns) != (
            relation == "!="
        )

    return equals


def frontier(
    rows: Sequence[Row], cost: Callable[[Row], Any] = operator.attrgetter("latency_ms")
) -> list[Row]:
    """The rows that no other beats in both cost and perplexity, the cheapest first."""
    kept, loss = list[Row](), comparable_loss(rows)
    for row in sorted(rows, key=lambda row: (cost(row), loss(row))):
        if not kept or loss(row) < loss(kept[-1]):
            kept.append(row)
    return kept


def comparable_loss(rows: Sequence[Row]) -> Callable[[Row], float]:
    """The perplexity. Where the rows' windows or tokenizers differ, it is over the source's."""
    is_relative = len({(row.windows, row.scored_tokens) for row in rows}) > 1 or any(
        row.token_ratio for row in rows
    )
    if is_relative and all(row.perplexity_increase is not None for row in rows):
        return lambda row: 1 + known(row.perplexity_increase)
    return lambda row: known(row.perplexity)

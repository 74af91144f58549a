"""What the readers share."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.results.causes import classify
from ovbench.results.fields import FIELDS, Keys
from ovbench.results.schema import REMOTE
from ovbench.system.errors import Cause, InputError
from ovbench.system.files import shown_path

# While it is read, a row also has the tool's other settings: those that two variants must share to be
# compared, and those that belong to a variant.
SETTINGS, OWN_SETTINGS = "settings", "own settings"
UNNAMED = "run"  # A variant that nothing names.
_EMPTY = dict.fromkeys(FIELDS)
_TYPES = {"float32": "f32", "fp32": "f32", "float16": "f16", "fp16": "f16", "bfloat16": "bf16"}
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Reader:
    """One tool's formats. Each function returns None for what is not that tool's."""

    tool: str
    read_object: Callable[[Path, dict[str, Any]], list[Keys] | None] = lambda path, content: None  # Of JSON.
    read_text: Callable[[Path, str], list[Keys] | None] = lambda path, text: None
    columns: frozenset[str] = frozenset()  # By which its Markdown table is known.


def blank_row(path: Path, tool: str) -> Keys:
    return _EMPTY | {
        "tool": tool,
        "engine": tool,
        "kernel": "stock",
        "status": "ok",
        "result": shown_path(path),
    }


def load_row(path: Path, tool: str, model: str | None, name: str | None) -> Keys:
    """Of a tool that sends requests to a server."""
    names = {"model": model_name(model or path.stem), "variant": name or UNNAMED}
    return blank_row(path, tool) | names | {"workload": "serve", "phase": "serve", "device": REMOTE}


def mean_lengths(row: Keys) -> str:
    """Of a load's prompts and answers, as in `512+128`."""
    return f"{row['prompt_tokens'] or 0:.0f}+{row['output_tokens'] or 0:.0f}"


def cells_of(line: str) -> list[str]:
    """Of a line in a Markdown table."""
    return [cell.strip() for cell in line.strip().strip("|").split("|")]


def failed(row: Keys, reason: str, evidence: str = "") -> Keys:
    cause = classify(reason)
    return row | {
        "status": "failed",
        "reason": reason[:200],
        "cause": (classify(evidence) if cause is Cause.OTHER else cause).value,
    }


def model_name(reference: str) -> str:
    """As ovbench names a source, and without the `-hf` that some conversions add."""
    return re.split(r"[/\\]", reference.strip().rstrip("/\\"))[-1].lower().removesuffix("-hf") or "unknown"


def type_name(given: Any) -> str | None:
    return _TYPES.get(name := str(given).lower().removeprefix("torch."), name) if given else None


def as_number(value: Any, place: str, *, decimal_comma: bool = True) -> float | None:
    """Without `decimal_comma`, nothing in the file says what a comma means, so `1,234` is refused."""
    if not isinstance(value, str):
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    text = value.strip()
    if text.lower() in ("", "nan", "none", "null", "n/a", "inf"):
        return None
    if "," in text:
        if not decimal_comma and _GROUPED.fullmatch(text):
            raise InputError(
                f"{place}: '{text}' is ambiguous, as its comma may part thousands or decimals. "
                "Save it with points."
            )
        is_decimal = text.rfind(",") > text.rfind(".") and text.count(",") == 1
        text = text.replace(".", "").replace(",", ".") if is_decimal else text.replace(",", "")
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        raise InputError(f"{place}: '{value[:40]}' is not a number. Restore the file.") from None


def as_count(value: Any, place: str) -> int | None:
    number = as_number(value, place, decimal_comma=False)
    return None if number is None else int(number)

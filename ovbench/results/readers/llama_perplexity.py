"""llama-perplexity's log: a perplexity, or the comparison that --kl-divergence makes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.results.fields import Keys
from ovbench.results.readers.common import Reader, as_number
from ovbench.results.readers.llama_log import runs_in

_TOOL = "llama-perplexity"
_NUMBER = r"-?\d+[.,]\d+"
# Pasting leaves all kinds of characters in place of the sign between a value and its standard error.
_MEASURED = re.compile(rf"\s*({_NUMBER})(?:[^\d\n]{{1,24}}?(\d+[.,]\d+))?")
_LABELS = {
    "perplexity": r"Mean PPL\(Q\)\s*:|Final estimate: PPL(?: over [^=]+=\d+)? =",
    "reference_perplexity": r"Mean PPL\(base\)\s*:",
    "perplexity_increase": r"Mean PPL\(Q\)/PPL\(base\)\s*:",
    "kl_divergence": r"Mean\s+KLD\s*:|KL-divergence statistics\s+Average:",
    "top_token_agreement": r"Same top p\s*:",
}
_LABEL = re.compile("|".join(f"(?P<{key}>{label})" for key, label in _LABELS.items()))
# Before May 2024, only the line of the last chunk had the other three.
_OLD_CHUNK = re.compile(
    r"(?m)^ *\d+ +(\d+\.\d+) +(-?\d+\.\d+) \S+ +\S+ +\S+ \S+ +\S+ +([01]\.\d+) \S+ +\S+ *$"
)
_CHUNKS = re.compile(r"over (\d+) chunks(?:, n_ctx=(\d+))?")
_Z = 1.96
_METHOD = (
    "llama-perplexity scores only the second half of each window, so its perplexity is not ovbench's. "
    "Its intervals take the tokens as independent."
)


def _figures(path: Path, text: str) -> Iterator[Keys]:
    """Of each run. A label that comes again begins the next."""
    found: Keys = {}
    for label in _LABEL.finditer(text):
        key, measured = str(label.lastgroup), _MEASURED.match(text, label.end())
        if key in found:
            yield found
            found = {}
        if not measured:
            continue
        value, error = (as_number(number, f"{path}, {key}") or 0 for number in measured.groups())
        scale, shift = (0.01 if key == "top_token_agreement" else 1), -(key == "perplexity_increase")
        found[key] = round(value * scale + shift, 9)
        if error and key != "reference_perplexity":
            found |= {
                f"{key}_{end}": found[key] + sign * _Z * error * scale
                for end, sign in (("low", -1), ("high", 1))
            }
    if (
        found.keys() & {"kl_divergence"}
        and "perplexity" not in found
        and (chunks := _OLD_CHUNK.findall(text))
    ):
        perplexity, log_ratio, same = map(float, chunks[-1])
        found |= {
            "perplexity": perplexity,
            "reference_perplexity": perplexity / math.exp(log_ratio),
            "perplexity_increase": math.expm1(log_ratio),
            "top_token_agreement": same,
        }
    yield from [found] * bool(found)


def _read_text(path: Path, text: str) -> list[Keys] | None:
    rows = []
    for row, part in runs_in(path, text, _TOOL) if "PPL" in text or "KL" in text else ():
        if chunks := _CHUNKS.search(part):
            row |= {"windows": int(chunks[1]), "window": int(chunks[2] or 0) or None}
        row |= {"phase": "quality", "notes": _METHOD, "method_notes": _METHOD}
        rows += [row | figures for figures in _figures(path, part)]
    return rows or None


READER = Reader(_TOOL, read_text=_read_text)

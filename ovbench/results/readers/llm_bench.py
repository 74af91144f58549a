"""OpenVINO's llm_bench: its log, its JSON and its CSV. Its sizes and latencies are across the batch."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import SETTINGS, Reader, as_number, blank_row, failed
from ovbench.system.tables import read_csv

TOOL = "llm_bench"
_STEP = re.compile(r"\[(warm-up|\d+|Average)\] ?(?:\[P(\d+)\]|(?:P|Prompt)\[(\d+)\])?(.*)")
_FIGURES = {
    "input": re.compile(r"Input token size: (\d+)"),
    "output": re.compile(r"Output size: (\d+)"),
    "first": re.compile(r"^(?:.*, )? ?(?:First|1st) token lan?tency: ([\d.]+) ms"),
    "later": re.compile(r", (?:other tokens|2nd tokens?) lan?tency: ([\d.]+) ms"),
}
_BATCH = re.compile(r"Batch_size=(\d+)|ms/(\d+)tokens|len of [a-z ]+: \d+ \* (\d+)")
_PRECISION = re.compile(
    r"(?:^|[-_.])((?:ov_)?(?:int[48]|fp(?:16|32)|bf16|nf4|w\d+a\d+|[48]bit).*)", re.IGNORECASE
)
_LAYOUT_FOLDERS = ("", ".", "pytorch", "dldt", "ov", "compressed_weights", "openvino_model.xml")
_FIRST_COLUMN = "1st_latency(ms)"


@dataclass
class _Prompt:
    """What was seen of one prompt, in the iterations after the warm-up."""

    figures: dict[str, list[float]] = field(default_factory=lambda: {key: [] for key in _FIGURES})

    def add(self, found: Mapping[str, float | None]) -> None:
        for key, value in found.items():
            self.figures[key] += [value] if value and value > 0 else []

    def typical(self, key: str) -> float | None:
        return statistics.median(self.figures[key]) if self.figures[key] else None


def _rows(row: Keys, prompts: Iterable[_Prompt]) -> list[Keys]:
    rows, batch = [], row["batch"]
    for prompt in (prompt for prompt in prompts if prompt.typical("first")):
        given, made, first, later = map(prompt.typical, _FIGURES)
        lengths = {
            "context": given and round(given / batch),
            "new_tokens": made and round(made / batch),
            "ttft_ms": first,
        }
        for phase, latency, tokens in (("prefill", first, given), ("decode", later, batch)):
            if latency:
                speed = tokens and 1000 * tokens / latency
                rows.append(row | lengths | {"phase": phase, "latency_ms": latency, "tokens_per_s": speed})
    return rows or [failed(row, "It has no iteration after the warm-up. Run llm_bench with -n 3.")]


def _named(path: Path, model: str, precision: str | None = None) -> Keys:
    parts = [part for part in re.split(r"[/\\]", model.strip()) if part.lower() not in _LAYOUT_FOLDERS] or [
        "unknown"
    ]
    found = _PRECISION.search(parts[-1])
    name = parts[-1][: found.start()] if found else parts[-1]
    stated = precision if precision and precision.lower() != "unknown" else None
    variant = stated or (found[1].removesuffix("-ov") if found else "unknown")
    return blank_row(path, TOOL) | {
        "model": (name or ["unknown", *parts][-2]).lower().removesuffix("-hf"),
        "variant": variant,
        "workload": "generate",
    }


def _read_run(path: Path, text: str) -> list[Keys]:
    model, version = (
        re.search(pattern, text) for pattern in (r"Model path=([^,\n]+)", r"runtime version: ([\d.]+)")
    )
    iterations: dict[object, _Prompt] = {}
    averages: dict[object, _Prompt] = {}
    batch, size = 1, None
    for step, index, other_index, rest in _STEP.findall(text):
        found = {key: float(match[1]) for key, pattern in _FIGURES.items() if (match := pattern.search(rest))}
        batch = int("".join(sizes.groups(""))) if (sizes := _BATCH.search(rest)) else batch
        # Older versions number no prompts, and only their sizes tell them apart.
        size = found.get("input", size)
        if step not in ("warm-up", "0") and found:
            (averages if step == "Average" else iterations).setdefault(
                (index or other_index, size), _Prompt()
            ).add(found)
    config = re.search(r"OV Config=(.*)", text)
    row = _named(path, model[1] if model else "") | {
        "batch": batch,
        "tool_version": version[1] if version else None,
        SETTINGS: {"config": config and config[1].strip(), "version": version and version[1]},
    }
    has_iterations = any(prompt.typical("first") for prompt in iterations.values())
    return _rows(row, (iterations if has_iterations else averages).values())


def _read_records(
    path: Path, shared: Mapping[str, Any], records: Sequence[Mapping[str, Any]], keys: Sequence[str]
) -> list[Keys]:
    """`keys` name the figures, in their order."""
    counted = [
        record for record in records if str(record["iteration"]).isdecimal() and int(record["iteration"])
    ]
    prompts: dict[object, _Prompt] = {}
    for record in counted or [record for record in records if record["iteration"] == "avg"]:
        values = (None if record.get(key) == "NA" else as_number(record.get(key), str(path)) for key in keys)
        prompts.setdefault(record.get("prompt_idx"), _Prompt()).add(dict(zip(_FIGURES, values, strict=True)))
    row = _named(path, str(shared["model"]), shared.get("precision")) | {
        "batch": int(shared.get("batch_size") or 1),
        "device": str(shared.get("device") or "").lower() or None,
        SETTINGS: {key: str(shared.get(key)) for key in ("framework", "num_beams")},
    }
    return _rows(row, prompts.values())


def _read_text(path: Path, text: str) -> list[Keys] | None:
    if _FIRST_COLUMN in text[:10_000]:
        header, lines, _ = read_csv(path, _FIRST_COLUMN.__eq__)
        runs: dict[object, list[dict[str, str]]] = {}
        for record in (dict(zip(header, map(str.strip, cells), strict=False)) for _, cells in lines):
            if record.get("model") not in (None, "", "model"):  # Its comments fill only the first column.
                run = map(
                    record.get, ("model", "precision", "framework", "device", "batch_size", "num_beams")
                )
                runs.setdefault(tuple(run), []).append(record)
        keys = ("input_size", "output_size", _FIRST_COLUMN, "2nd_avg_latency(ms)")
        return [row for run in runs.values() for row in _read_records(path, run[0], run, keys)]
    parts = re.split(r"(?m)^(?=.*Model path=)", text)
    timed = [part for part in parts if any(_FIGURES["first"].search(step[3]) for step in _STEP.findall(part))]
    return [row for part in timed for row in _read_run(path, part)] or None


def _read_object(path: Path, content: dict[str, Any]) -> list[Keys] | None:
    if not content.keys() >= {"metadata", "perfdata"}:
        return None
    keys = ("input_size", "output_size", "first_latency", "second_avg_latency")
    return _read_records(path, content["metadata"], content["perfdata"]["results"], keys)


READER = Reader(TOOL, _read_object, _read_text)

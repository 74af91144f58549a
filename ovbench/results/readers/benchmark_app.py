"""benchmark_app's console logs and reports, from Python and C++, since 2020. Each run is one row."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ovbench.results.benchmark_app_log import failure_cause, read_properties
from ovbench.results.fields import Keys
from ovbench.results.readers.common import (
    OWN_SETTINGS,
    SETTINGS,
    UNNAMED,
    Reader,
    as_count,
    as_number,
    blank_row,
    failed,
    type_name,
)

REPORT_SECTIONS = ("cmd_options", "configuration_setup", "execution_results")
CSV_SECTION = re.compile(
    r'^"?(Command line parameters|Configuration setup|Execution results)\W*$', re.MULTILINE
)
LOG_MARK = re.compile(r"\[Step \d+/1[01]\]|Throughput:\s+[\d.,]+ FPS|^benchmark_app: error", re.MULTILINE)
_OWN_LINE = re.compile(
    r'^[^"\n]*\[Step \d+/1[01]\] [A-Z][a-z]+[^"\\\n]*$|^benchmark_app: error', re.MULTILINE
)
_RESULT_LINES = (
    r"(?m)Throughput:\s+[\d.,]+ FPS\s*$",
    r"(?m)(Count:\s+\d+ iterations|(Latency|Median):.* [mu]s)\s*$",
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIMESTAMP = re.compile(
    r"^\[?(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?\]? ?", re.MULTILINE
)
_COMMAND = re.compile(r"benchmark_app\S* .*?(?:-m|--path_to_model)[ =]+['\"]?([^\s'\"]+)(.*)")
_LATENCY = re.compile(
    r"(Median|Average|AVG|Avg|Min|MIN|Max|MAX|Latency|\d+ percentile)(?: \([^)]*\))?:\s+([\d.,]+) ?(ms|us)"
)
_GROUP = re.compile(r"^(?:\[ INFO \])?\s*(?:\d+\. )?(\S+ ?: .*[\[{].*)$", re.MULTILINE)
_FLAGS = (
    "api",
    "api type",
    "nstreams",
    "number streams",
    "nthreads",
    "number threads",
    "nireq",
    "b",
    "infer precision",
)
_KEYS = {
    "median": "latency_ms",
    "latency": "latency_ms",
    "average": "average_ms",
    "avg": "average_ms",
    "min": "min_ms",
    "max": "max_ms",
    "50 percentile": "latency_ms",
    "90 percentile": "p90_ms",
    "99 percentile": "p99_ms",
}


def read_log(path: Path, text: str) -> list[Keys]:
    runs = _split_runs(_TIMESTAMP.sub("", _COLOUR.sub("", text)).splitlines())
    return [
        _read_run(path, run, f"run {number}" if len(runs) > 1 else UNNAMED)
        for number, run in enumerate(runs, 1)
    ]


def read_csv_report(path: Path, text: str) -> list[Keys]:
    pairs = (
        re.split(r"[;\t,]", line.replace('"', "").rstrip(";,\t "), maxsplit=1) for line in text.splitlines()
    )
    return read_report(path, [(pair[0], pair[1]) for pair in pairs if len(pair) == 2])


def read_json_report(path: Path, content: Mapping[str, Any]) -> list[Keys]:
    return read_report(
        path, [pair for section in REPORT_SECTIONS for pair in (content.get(section) or {}).items()]
    )


def read_report(path: Path, pairs: Iterable[tuple[str, Any]]) -> list[Keys]:
    values: dict[str, Any] = {}
    for key, value in pairs:  # The figures of shape groups repeat the names of the totals, after them.
        values.setdefault(key.strip(" -").lower().replace("_", " "), value)

    def first(*keys: str) -> Any:
        return next((values[key] for key in keys if key in values), None)

    def number(*keys: str) -> float | None:
        return as_number(first(*keys), f"{path}, {keys[0]}")

    row = _named(path, first("m", "path to model"), UNNAMED) | {
        "data_shape": str(first("data shape", "shape") or "") or None,
        OWN_SETTINGS: {key: str(values[key]) for key in _FLAGS if key in values},
        "device": str(first("target device") or "").lower() or None,
        "count": as_count(first("total number of iterations", "iterations num"), str(path)),
        "duration_ms": number("total execution time (ms)", "execution time"),
        "fps": number("throughput"),
        "latency_ms": None
        if number("latency percentile", "percentile boundary") not in (None, 50)
        else number("latency (ms)", "median latency (ms)", "latency median"),
        "average_ms": number("avg latency", "average latency (ms)", "latency avg"),
        "min_ms": number("min latency", "min latency (ms)", "latency min"),
        "max_ms": number("max latency", "max latency (ms)", "latency max"),
        "load_ms": number("read model time (ms)", "read network time (ms)", "read model time"),
        "compile_ms": number("compile model time (ms)", "load network time (ms)", "load model time"),
        "hint": str(first("hint", "perf hint") or "").lower() or None,
    }
    if row["fps"] is None:
        return [failed(row, " ".join(str(first("error") or "The report has no results.").split()))]
    requests = number("number of parallel infer requests", "nireq")
    return [_with_tokens(row, str(first("data shape", "shape") or ""), requests)]


def _split_runs(lines: list[str]) -> list[str]:
    """A run ends at its throughput, or where a command or an earlier step begins another."""
    runs: list[list[str]] = [[]]
    step = 0
    for line in lines:
        number = int(found[1]) if (found := re.search(r"\[Step (\d+)/", line)) else None
        if (number is not None and number < step) or (step and _COMMAND.search(line)):
            runs.append([])
            step = 0
        runs[-1].append(line)
        step = number + 1 if number == 1 else number or step
        if re.search(r"Throughput:.*FPS", line):
            runs.append([])
            step = 0
    return [text for run in runs if LOG_MARK.search(text := "\n".join(run))]


def _read_run(path: Path, text: str, name: str) -> Keys:
    def found(pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, text, re.MULTILINE)) else None

    def number(pattern: str) -> float | None:
        return as_number(found(pattern), str(path))

    command, properties = _COMMAND.search(text), read_properties(text)
    device = found(r"Device info:?\s*\n(?:\[ INFO \])?\s*([A-Z][A-Z.:,0-9]+)\s*$")
    row = _named(path, command[1] if command else None, name) | {
        "tool_version": found(r"Build ?\.+ (20\d\d\.\d+\.\d+)"),
        "device": device.lower() if device else None,
        "data_shape": found(r"benchmark_app.* --?(?:data_)?shape[ =]+['\"]?([^\s'\"]+)")
        or found(r"Reshaping (?:model|network): (.*\S)"),
        SETTINGS: {
            "requests": found(r"(\d+) inference requests"),
            "precision": properties.get("INFERENCE_PRECISION_HINT"),
        },
        "threads": int(threads) or None
        if (threads := properties.get("INFERENCE_NUM_THREADS", "")).isdecimal()
        else None,
        "streams": int(streams) if (streams := properties.get("NUM_STREAMS", "")).isdecimal() else None,
        "hint": properties.get("PERFORMANCE_HINT", "").rpartition(".")[2].lower() or None,
        "inference_precision": type_name(properties.get("INFERENCE_PRECISION_HINT")),
        "load_ms": number(r"Read (?:model|network) took ([\d.,]+) ms"),
        "compile_ms": number(r"(?:Compile model|Load network) took ([\d.,]+) ms"),
        "count": as_count(found(r"Count:\s+(\d+) iterations"), str(path)),
        "duration_ms": number(r"Duration:\s+([\d.,]+) ms"),
        "fps": number(r"Throughput:\s+([\d.,]+) FPS"),
    }
    if row["fps"] is None:
        has_error = "[ ERROR ]" in text or "benchmark_app: error" in text
        return failed(
            row,
            (failure_cause(text) if has_error else None) or "Unfinished: the log ends before its results.",
        )
    results = text[max(0, text.rfind("Count:")) :]
    totals, *parts = _GROUP.split(results)
    groups = [
        {"shapes": shapes.strip()} | _latencies(figures, path)
        for shapes, figures in zip(parts[::2], parts[1::2], strict=True)
    ]
    row |= _latencies(totals, path) | {"shape_groups": [group for group in groups if len(group) > 1] or None}
    if row["latency_ms"] is None:
        row["notes"] = "Its log has no median latency."
    # The shapes that ran: those of its groups, of its command, or of the last listing of its inputs.
    listed = text[max(text.rfind(" inputs:"), 0) :]
    shapes = " ".join(str(group["shapes"]) for group in groups) or found(
        r"Defined \d+ tensor groups:((?:\n.*input_ids.*)+)"
    )
    return _with_tokens(
        row, shapes or f"{command[0] if command else ''}\n{listed}", number(r"(\d+) inference requests")
    )


def _latencies(text: str, path: Path) -> dict[str, float]:
    return {
        _KEYS[label.lower()]: (as_number(value, str(path)) or 0) / (1000 if unit == "us" else 1)
        for label, value, unit in _LATENCY.findall(text)
        if label.lower() in _KEYS
    }


def _named(path: Path, model_path: str | None, name: str) -> Keys:
    """By the model's folders when they are known, and else by the file."""
    row = blank_row(path, "benchmark_app") | {"model": path.stem, "variant": name, "workload": "inference"}
    if model_path:
        xml = PurePosixPath(str(model_path).replace("\\", "/"))
        in_folder = xml.stem == "openvino_model" and xml.parent.parent.name
        row |= (
            {"model": xml.parent.parent.name.lower(), "variant": xml.parent.name}
            if in_folder
            else {"model": xml.stem, "variant": xml.parent.name or name}
        )
    return row


def _with_tokens(row: Keys, shapes: str, requests: float | None) -> Keys:
    """FPS counts passes, times a guessed batch. Only the shape of input_ids says how many tokens that is."""

    def sizes(name: str) -> set[tuple[int, int]]:
        runs = re.findall(rf"{name}[^\[{{\n]*(?:\[[A-Z.,?]+\] / )?((?:[\[{{]\d+, ?\d+[\]}}])+)", shapes)
        return {
            (int(rows), int(columns)) for run in runs for rows, columns in re.findall(r"(\d+), ?(\d+)", run)
        }

    tokens, masks = sizes("input_ids"), sizes("attention_mask")
    if len(tokens) != 1 or not (row["count"] and row["duration_ms"]):
        return row
    ((batch, length),) = tokens
    pass_ms = (
        row["latency_ms"] if (requests or 1) == 1 and row["latency_ms"] else row["duration_ms"] / row["count"]
    )
    row |= {"batch": batch, "tokens_per_s": 1000 * math.prod((batch, length)) / pass_ms}
    if len(masks) == 1:
        row["context"] = masks.pop()[1]
    return row | {"workload": "step", "phase": "step"} if length == 1 and "past_key_values" in shapes else row


def _is_log(text: str) -> bool:
    """Not a file that quotes a line of one, or holds one as an escaped string."""
    lines = _TIMESTAMP.sub("", _COLOUR.sub("", text))
    return bool(_OWN_LINE.search(lines) or all(re.search(line, lines) for line in _RESULT_LINES))


def _read_text(path: Path, text: str) -> list[Keys] | None:
    if _is_log(text):
        return read_log(path, text)
    return read_csv_report(path, text) if CSV_SECTION.search(text) else None


READER = Reader(
    "benchmark_app",
    lambda path, content: (
        read_json_report(path, content) if len(content.keys() & REPORT_SECTIONS) > 1 else None
    ),
    _read_text,
)

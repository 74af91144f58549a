"""Reads what benchmark_app prints."""

import re
from dataclasses import dataclass
from typing import Any

_PROPERTY = re.compile(r"^\[ INFO \]   ([A-Z_]+): (.*)$", re.MULTILINE)
_MEDIAN = re.compile(r"Median:\s+([\d.]+) (ms|us)")
_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "uint8_t": "u8", "uint4_t": "u4"}


@dataclass(frozen=True)
class Log:
    count: int
    duration_ms: float
    median_ms: float
    requests: int
    load_ms: float | None
    compile_ms: float | None
    properties: dict[str, str]  # Of the compiled model.


def parse_log(text: str) -> Log | None:
    """None when the run did not get as far as its results."""
    count = re.search(r"Count:\s+(\d+) iterations", text)
    duration = re.search(r"Duration:\s+([\d.]+) ms", text)
    medians = [float(value) / (1000 if unit == "us" else 1) for value, unit in _MEDIAN.findall(text)]
    if not (count and duration and medians):
        return None
    requests = re.search(r"(\d+) inference requests", text)
    return Log(
        count=int(count[1]),
        duration_ms=float(duration[1]),
        median_ms=medians[0],
        requests=int(requests[1]) if requests else 1,
        **parse_preparation(text),
    )


def parse_preparation(text: str) -> dict[str, Any]:
    """What it prints before it starts to time."""
    took = {"load_ms": _took("Read model", text), "compile_ms": _took("Compile model", text)}
    return took | {"properties": read_properties(text)}


def read_properties(text: str) -> dict[str, str]:
    return {key: _plain(value) for key, value in _PROPERTY.findall(text)}


def failure_cause(text: str) -> str | None:
    """The cause may be several lines under the error mark, after the places in OpenVINO that passed it on."""
    if usage := re.search(r"^benchmark_app: error: (.*)$", text, re.MULTILINE):
        return usage[1]
    _, marked, rest = text.partition("[ ERROR ]")
    lines = (
        rest.partition("Traceback (most recent call last)")[0].splitlines()
        if marked
        else text.splitlines()[-1:]
    )
    telling = [
        line.strip()
        for line in lines
        if not re.match(r"\s*(Exception from .*:\d+:|\[ INFO \].*|\[Step .*)?\s*$", line)
    ]
    return " ".join(telling)[:400] or None


def _plain(value: str) -> str:
    match = re.fullmatch(r"<Type: '(\w+)'>", value.strip())
    return _TYPE_NAMES.get(match[1], match[1]) if match else value.strip()


def _took(work: str, text: str) -> float | None:
    match = re.search(rf"{work} took ([\d.]+) ms", text)
    return float(match[1]) if match else None

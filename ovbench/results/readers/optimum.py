"""optimum-benchmark's JSON and flattened CSV, such as LLM-Perf's, in ovbench's definitions."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import (
    OWN_SETTINGS,
    SETTINGS,
    Reader,
    as_count,
    as_number,
    blank_row,
    failed,
    model_name,
    type_name,
)
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object
from ovbench.system.tables import read_csv

TOOL = "optimum-benchmark"
JOULES_A_KWH = 3.6e6
MEMORY_KEYS = {
    "max_ram": "peak_rss_mb",
    "max_allocated": "peak_gpu_allocated_mb",
    "max_reserved": "peak_gpu_reserved_mb",
}
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception|Interrupt|Exit)\b.*", re.MULTILINE)
_OWN_KEY = re.compile(r"config\.backend\.|(report\.)?prefill\.(latency|memory)\.|report\.traceback")
_MODEL = "config.backend.model"
_CONFIG_FILES = ("benchmark_config.json", "experiment_config.json")
_SETTINGS = ("version", "torch_compile", "better_transformer", "to_bettertransformer", "cache_implementation")
_OWN_SETTINGS = (
    "quantization_scheme", "quantization", "load_in_8bit", "load_in_4bit", "half",
    *(f"quantization_config.{key}" for key in ("bits", "version", "load_in_4bit", "exllama_config.version")),
)  # fmt: skip
_TRACEBACK_END = 4000  # Characters, which hold the last exception.


def is_column(name: str) -> bool:
    return name.startswith(("config.", "report."))


def is_config_of_a_report(path: Path) -> bool:
    return path.name in _CONFIG_FILES and any(path.parent.glob("benchmark_report.*"))


def read_table(path: Path) -> list[Keys]:
    table, blank, rows = read_csv(path, is_column), blank_row(path, TOOL), []
    header = [name.replace(" ", "_") for name in table.header]
    if _MODEL not in header:
        raise InputError(f"{path} has no column {_MODEL}. Restore the header that optimum-benchmark wrote.")
    for line, cells in table.rows:
        values = dict(zip(header, cells, strict=False))
        # Not a case: a spreadsheet's totals, or the header again where files were joined.
        if values.get(_MODEL, "").strip().lower() not in ("", _MODEL):
            rows += rows_of(values, blank, f"{path}, line {line}", table.delimiter != ",")
    return rows


def read_json(path: Path, content: Mapping[str, Any]) -> list[Keys]:
    """A report without its config takes the one beside it."""
    if not any(key.partition(".")[0] == "report" for key in content):
        beside = next(
            (file for name in _CONFIG_FILES if (file := path.with_name(name)).exists()),
            None,
        )
        content = {"report": content, "config": read_json_object(beside) if beside else {}}
    return rows_of(dict(flatten(content, "")), blank_row(path, TOOL), str(path), False)


def flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
        )


def rows_of(values: Mapping[str, Any], blank: Keys, place: str, decimal_comma: bool) -> list[Keys]:
    def scenario(*keys: str) -> int | None:
        names = (f"config.{section}.{key}" for key in keys for section in ("scenario", "benchmark"))
        return next(
            filter(None, (as_count(values.get(name), place) for name in names if values.get(name))), None
        )

    def backend(key: str) -> str:
        return str(values.get(f"config.backend.{key}") or "").strip()

    gpu = re.sub(r"[\[\]']", "", str(values.get("config.environment.gpu") or "")).partition(",")[0].strip()
    cpu, cpus = (
        str(values.get("config.environment.cpu") or "").strip(),
        as_count(values.get("config.environment.cpu_count"), place),
    )
    device = backend("device").lower().partition(":")[0] or None
    row = blank | {
        "model": model_name(backend("model")),
        "variant": str(values.get("config.name") or values.get("config.experiment_name") or "unnamed"),
        "engine": f"{TOOL} {backend('name')}".strip(),
        "tool_version": values.get("config.environment.optimum_benchmark_version") or None,
        "device": device,
        "workload": "generate",
        "batch": scenario("input_shapes.batch_size"),
        "context": scenario("input_shapes.sequence_length"),
        "new_tokens": scenario("generate_kwargs.max_new_tokens", "new_tokens"),
        "inference_precision": type_name(backend("torch_dtype")),
        "attention": backend("attn_implementation") or None,
        "threads": as_count(backend("intra_op_num_threads"), place),
        "machine": ", ".join(filter(None, (cpu, f"{cpus} CPUs" if cpus else None))) or None,
        "gpu": gpu if gpu and device == "cuda" else None,
        "synthetic": backend("no_weights").lower() in ("true", "1", "wahr", "vrai"),
        SETTINGS: {key: backend(key) for key in _SETTINGS if backend(key).lower() not in ("", "false")},
        OWN_SETTINGS: {key: backend(key) for key in _OWN_SETTINGS if backend(key)},
    }
    if traceback := str(values.get("report.traceback") or "").strip()[-_TRACEBACK_END:]:
        raised = _EXCEPTION.findall(traceback) or traceback.splitlines()[-1:]
        return [failed(row, raised[-1].strip(), " ".join(raised[:-1]))]
    measured = [
        figures
        for phase in ("prefill", "decode")
        if (figures := _phase(values, phase, row, place, decimal_comma))
    ]
    first_token = next((figures["latency_ms"] for figures in measured if figures["phase"] == "prefill"), None)
    return [row | figures | {"ttft_ms": first_token} for figures in measured] or [
        failed(row, "It has no prefill or decode latency.")
    ]


def _phase(values: Mapping[str, Any], phase: str, row: Keys, place: str, decimal_comma: bool) -> Keys | None:
    def number(key: str) -> float | None:
        return as_number(
            values.get(f"report.{phase}.{key}"), f"{place}, {phase}.{key}", decimal_comma=decimal_comma
        )

    # Its decode latency covers all tokens but the first. Its per_token samples hold prefills too, and are
    # not used.
    passes = 1 if phase == "prefill" else (row["new_tokens"] or 1) - 1
    median, mean = (
        number("latency.p50") or number("latency.mean"),
        number("latency.mean") or number("latency.p50"),
    )
    if not (median and mean):
        return None
    tokens = (row["batch"] or 0) * ((row["context"] or 0) if phase == "prefill" else passes)
    energy = number("energy.total")
    return {
        "phase": phase,
        "latency_ms": 1000 * median / passes if passes else None,
        "tokens_per_s": tokens / (median if phase == "prefill" else mean) or None,
        "joules_per_token": JOULES_A_KWH * energy / tokens if energy and tokens else None,
        **{ours: number(f"memory.{theirs}") or None for theirs, ours in MEMORY_KEYS.items()},
    }


def _read_object(path: Path, content: dict[str, Any]) -> list[Keys] | None:
    sections = {key.partition(".")[0] for key in content}
    if sections & {"report", "prefill", "traceback"} and any(map(_OWN_KEY.match, dict(flatten(content, "")))):
        return read_json(path, content)
    return [] if {"backend", "launcher"} <= sections else None  # A config is read with its report.


READER = Reader(TOOL, _read_object)

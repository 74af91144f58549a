"""GuideLLM's reports in JSON and YAML, from 0.2 on."""

import re
from pathlib import Path
from typing import Any

import yaml

from ovbench.results.fields import Keys
from ovbench.results.readers.common import (
    OWN_SETTINGS,
    SETTINGS,
    Reader,
    as_count,
    as_number,
    failed,
    load_row,
    mean_lengths,
)
from ovbench.system.errors import InputError, summarize

# The metric, its statistic, and the factor to our unit. Its own time for a token includes the first one.
_FIGURES = {
    "requests_per_s": ("requests_per_second", "mean", 1),
    "latency_ms": ("request_latency", "median", 1000),
    "ttft_ms": ("time_to_first_token_ms", "median", 1),
    "ttft_p99_ms": ("time_to_first_token_ms", "p99", 1),
    "tpot_ms": ("inter_token_latency_ms", "median", 1),
    "tpot_p99_ms": ("inter_token_latency_ms", "p99", 1),
    "prompt_tokens": ("prompt_token_count", "mean", 1),
    "output_tokens": ("output_token_count", "mean", 1),
}
_SPEED = "output_tokens_per_second"
_IN_YAML = re.compile(r"(?m)^[- ]*type_: generative_benchmark\s*$")
_IN_CSV = re.compile(r"Run Info[,;\t]Run Info|Type[,;\t]Run Id[,;\t]Id")


def _read_benchmark(path: Path, benchmark: dict[str, Any], version: str | None) -> Keys:
    metrics, config = benchmark["metrics"], benchmark.get("config") or benchmark["args"]
    strategy, totals = config["strategy"], metrics.get("request_totals") or benchmark["request_totals"]
    worker = benchmark.get("worker") or {}  # Before 0.4.
    server = config.get("backend") or {key.removeprefix("backend_"): value for key, value in worker.items()}
    kind = strategy["type_"]
    succeeded, errored = (as_count(totals[key], f"{path}, {key}") or 0 for key in ("successful", "errored"))
    row = load_row(path, "GuideLLM", server.get("model"), None) | {
        "tool_version": version,
        "users": 1 if kind == "synchronous" else as_count(strategy.get("streams"), f"{path}, streams"),
        "rate": as_number(strategy.get("rate"), f"{path}, rate"),
        "requests": succeeded + errored,
        "failed_requests": errored,
        # A URL may hold a password.
        OWN_SETTINGS: {"target": re.sub(r"(?<=//)[^/]*@|\?.*", "", str(server.get("target") or ""))},
    }
    if not succeeded:
        return failed(row, "No request succeeded.")
    for key, (name, statistic, factor) in _FIGURES.items():
        summary = (metrics.get(name) or {}).get("successful") or {}
        value = (summary | summary.get("percentiles", {})).get(statistic)
        row[key] = factor * (as_number(value, f"{path}, {name}") or 0) or None
    return row | {
        "tokens_per_s": as_number(metrics[_SPEED]["total"]["mean"], f"{path}, {_SPEED}"),
        SETTINGS: {"strategy": kind, "tokens": mean_lengths(row)},
    }


def _read_object(path: Path, report: dict[str, Any]) -> list[Keys] | None:
    benchmarks = report.get("benchmarks")
    if not isinstance(benchmarks, list) or not all("metrics" in benchmark for benchmark in benchmarks):
        return None
    version = (report.get("metadata") or {}).get("guidellm_version")
    return [_read_benchmark(path, benchmark, version) for benchmark in benchmarks]


def _read_text(path: Path, text: str) -> list[Keys] | None:
    if _IN_CSV.search(text[:4000]):
        raise InputError(
            f"{path} is GuideLLM's summary, whose percentiles have no names. Give its JSON report."
        )
    if not _IN_YAML.search(text):
        return None
    try:
        return _read_object(path, yaml.load(text, yaml.CSafeLoader))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML ({summarize(error)[:80]}). Restore the file.") from None


READER = Reader("GuideLLM", _read_object, _read_text)

"""The results of `vllm bench serve`, and of benchmark_serving.py before it."""

from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import (
    SETTINGS,
    Reader,
    as_count,
    as_number,
    failed,
    load_row,
    mean_lengths,
)

_NEEDED = {"completed", "duration", "request_throughput", "total_input_tokens"}
_FIGURES = {
    "requests_per_s": "request_throughput",
    "tokens_per_s": "output_throughput",
    "latency_ms": "median_e2el_ms",
    "ttft_ms": "median_ttft_ms",
    "ttft_p99_ms": "p99_ttft_ms",
    "tpot_ms": "median_tpot_ms",
    "tpot_p99_ms": "p99_tpot_ms",
    "tokens_per_pass": "spec_decode_acceptance_length",
}
_SETTINGS = ("burstiness", "best_of", "ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")


def _read_object(path: Path, result: dict[str, Any]) -> list[Keys] | None:
    if not result.keys() >= _NEEDED:
        return None

    def number(key: str) -> float | None:
        return as_number(result.get(key), f"{path}, {key}")

    completed = as_count(result["completed"], f"{path}, completed") or 0
    sent = int(number("num_prompts") or completed + (number("failed") or 0))
    row = load_row(
        path, "vllm bench", result.get("model_id"), result.get("label") or result.get("backend")
    ) | {
        "users": as_count(result.get("max_concurrency"), f"{path}, max_concurrency"),
        "rate": number("request_rate"),
        "requests": sent,
        "failed_requests": sent - completed,
    }
    if not completed:  # Its figures are then zeros.
        return [failed(row, "No request succeeded.")]
    row |= {key: number(theirs) or None for key, theirs in _FIGURES.items()}
    row["goodput"] = number("request_goodput") or number("request_goodput:")  # So it was once spelt.
    for key, total in (("prompt_tokens", "total_input_tokens"), ("output_tokens", "total_output_tokens")):
        row[key] = (number(total) or 0) / completed or None
    settings = {key: str(result[key]) for key in _SETTINGS if result.get(key) is not None}
    return [row | {SETTINGS: settings | {"tokens": mean_lengths(row)}}]


READER = Reader("vllm bench serve", _read_object)

"""Rows in optimum-benchmark's flattened layout: one record for each `generate` case."""

from collections.abc import Sequence
from typing import Any

from ovbench.results.fields import Row
from ovbench.results.readers.optimum import JOULES_A_KWH, MEMORY_KEYS
from ovbench.results.schema import CASE_KEYS
from ovbench.system.console import warn

_DTYPES: dict[str | None, str] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def optimum_records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    usable = [row for row in rows if row.workload == "generate" and row.phase in ("prefill", "decode", None)]
    if len(usable) < len(rows):
        warn(f"{len(rows) - len(usable)} rows are left out: that layout holds only prefill and decode.")
    open_cases: dict[object, dict[str, Any]] = {}
    for row in usable:
        case = tuple(map(row.get, (*CASE_KEYS, "other_settings", "machine", "result")))
        record = open_cases.get(case)
        if record is None or row.status != "ok" or f"report.{row.phase}.latency.unit" in record:
            record = open_cases[case] = _config(row)
            records.append(record)
        if row.status == "ok":
            record |= {f"report.{row.phase}.{key}": value for key, value in _report(row).items()}
        else:
            del open_cases[case]
    return records


def _config(row: Row) -> dict[str, Any]:
    return {
        "config.name": row.variant + (f"-{row.kernel}-kernel" if row.kernel != "stock" else ""),
        "config.backend.name": {"torch": "pytorch", "benchmark_app": "openvino", "genai": "openvino"}.get(
            row.engine, row.engine.split()[-1]
        ),
        "config.backend.model": row.model,
        "config.backend.device": row.device,
        "config.backend.no_weights": row.synthetic,
        "config.backend.torch_dtype": _DTYPES.get(row.inference_precision, row.inference_precision),
        "config.backend.attn_implementation": row.attention,
        "config.backend.intra_op_num_threads": row.threads,
        "config.scenario.input_shapes.batch_size": row.batch,
        "config.scenario.input_shapes.sequence_length": row.context,
        "config.scenario.generate_kwargs.max_new_tokens": row.new_tokens,
        "config.environment.cpu": row.machine,
        "config.environment.gpu": row.gpu and f"['{row.gpu}']",
        "report.traceback": None if row.status == "ok" else row.reason or row.status,
    }


def _report(row: Row) -> dict[str, Any]:
    passes = 1 if row.phase == "prefill" else (row.new_tokens or 1) - 1
    tokens = (row.batch or 0) * ((row.context or 0) if row.phase == "prefill" else passes)
    rate = row.mean_tokens_per_s or row.tokens_per_s
    return {
        "latency.unit": "s",
        "latency.p50": row.latency_ms and row.latency_ms * passes / 1000,
        "latency.mean": rate and tokens / rate,
        "throughput.unit": "tokens/s",
        "throughput.value": rate,
        "memory.unit": "MB",
        **{f"memory.{theirs}": row.get(ours) for theirs, ours in MEMORY_KEYS.items()},
        "energy.unit": "kWh",
        "energy.total": row.joules_per_token and row.joules_per_token * tokens / JOULES_A_KWH,
    }

"""The rows and the table of `ovbench profile`."""

from collections.abc import Sequence
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.executed import SPARSE_RATE
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.kernels.build import KernelUnavailable
from ovbench.artifacts.variant import Variant
from ovbench.bench.plan import plan_timings
from ovbench.bench.request import Request
from ovbench.results.schema import Case
from ovbench.system.child import call_in_child
from ovbench.system.console import number, say, warn
from ovbench.system.errors import InputError
from ovbench.system.terminal import Column, terminal_table, wrap

_CASE_KEYS = {
    "model",
    "variant",
    "kernel",
    "batch",
    "context",
    "new_tokens",
    "kv_dtype",
    "inference_precision",
    "threads",
}


def profile_rows(variant: Variant, request: Request) -> list[dict[str, Any]]:
    rows, workspace = [], request.workspace
    for planned in plan_timings(Variants.of(variant), request):
        planned.require_within_limit()
        case, options = planned.engine.settled(planned.case), planned.engine.settings
        try:
            graph_set = GraphSet.open(variant, case.kernel, options.int8_form, workspace.graph_cache)
        except KernelUnavailable as error:
            if options.kernel:
                raise InputError(str(error)) from None
            warn(str(error))
            continue
        say(f"Profiling {variant.name} with the {case.kernel} kernel ...")
        for phase, parts in call_in_child(_profile, graph_set, case).items():
            rows += [
                case.model_dump(include=_CASE_KEYS)
                | {"synthetic": variant.synthetic, "phase": phase, "part": part}
                | {"latency_ms": spent, "share": spent / sum(parts.values())}
                for part, spent in parts.items()
            ]
    return rows


def profile_table(rows: Sequence[dict[str, Any]]) -> str:
    columns = [Column("part", [*dict.fromkeys(row["part"] for row in rows), "total"], numeric=False)]
    for phase in ("decode", "prefill"):
        for kernel in dict.fromkeys(row["kernel"] for row in rows):
            of_kernel = [row for row in rows if (row["phase"], row["kernel"]) == (phase, kernel)]
            cells = [f"{number(row['latency_ms'])} {row['share']:4.0%}" for row in of_kernel]
            total = f"{number(sum(row['latency_ms'] for row in of_kernel))} 100%"
            columns.append(Column(f"{phase} ms, {kernel}", [*cells, total], numeric=True))
    heading = (
        "{model} / {variant}: context {context}, batch {batch}, "
        "{inference_precision}, KV {kv_dtype}, threads {threads}".format(**rows[0])
    )
    note = "Profiling slows the run. The rest is what no layer has fused, and OpenVINO's time between layers."
    return "\n".join(
        [
            wrap(heading + (", synthetic weights" if rows[0]["synthetic"] else "")),
            terminal_table(columns),
            "",
            note,
        ]
    )


def _profile(graph_set: GraphSet, case: Case) -> dict[str, dict[str, float]]:
    from ovbench.inspection.counters import profile

    assert case.batch and case.context and case.new_tokens
    config = {
        "INFERENCE_PRECISION_HINT": case.inference_precision,
        "KV_CACHE_PRECISION": case.kv_dtype,
        "INFERENCE_NUM_THREADS": case.threads,
        SPARSE_RATE: graph_set.variant.sparse_decompression_rate or 1,
    }
    return profile(
        graph_set,
        {key: str(value) for key, value in config.items()},
        case.batch,
        case.context,
        case.new_tokens,
    )

"""Rows, derived from result files."""

import shlex
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from ovbench.results.baselines import Baselines
from ovbench.results.capacity import serving_keys
from ovbench.results.disturbances import disturbances
from ovbench.results.fields import Keys, Row
from ovbench.results.namesakes import told_apart
from ovbench.results.schema import CASE_KEYS, PEAKS, REMOTE, Kind, Note, Result
from ovbench.results.scores import Scores
from ovbench.results.speedups import speedup_keys
from ovbench.results.store import Record
from ovbench.system.errors import require_choice
from ovbench.system.files import shown_path

_VERSIONS = ("ovbench", "openvino", "nncf", "transformers")
_DURATIONS = ("load_ms", "compile_ms", "handover_ms")


def make_rows(records: Sequence[Record], baseline: str | None = None) -> list[Row]:
    results = told_apart([record.result for record in records])
    records = [Record(record.path, result) for record, result in zip(records, results, strict=True)]
    if baseline:
        baseline = require_choice("baseline", baseline, {result.case.variant for result in results})
    baselines = Baselines(results, baseline)
    scores = Scores(results)
    rows = []
    for record in records:
        result = record.result
        row = _describe(record)
        if result.status != "ok":
            rows.append(row)
        elif result.quality or result.tasks or result.answers:
            rows += [row | {"phase": "quality"} | keys for keys in scores.own_rows(result)]
        else:
            reference, plain = baselines.find(result), baselines.without_draft(result)
            row |= scores.beside(result)
            row |= _with_notes(row, row.pop("scoring_notes", ()))
            rows += [
                row
                | _timing(result, phase)
                | speedup_keys(result, reference, phase)
                | _of_draft(speedup_keys(result, plain, phase))
                for phase in result.phases
            ]
            rows += _of_loads(row, record, reference, plain) if result.case.kind is Kind.LOAD else ()
    add_gpu_ratios(typed := [Row(**keys) for keys in rows])
    return typed


def _of_draft(against_plain: Keys) -> Keys:
    return {f"draft_{key}": value for key, value in against_plain.items() if key.startswith("speedup")}


def _of_loads(row: Keys, record: Record, reference: Result | None, plain: Result | None) -> Iterator[Keys]:
    gains = (
        {load.users: _of_draft(keys) for load, keys, _ in serving_keys(record.result, plain)} if plain else {}
    )
    for load, keys, notes in serving_keys(record.result, reference):
        keys |= gains.get(load.users, {})
        script = load.served[-1].script
        yield (
            row
            | keys
            | {
                "script": shown_path(record.path.with_name(Path(script).name)) if script else None,
                "peak_rss_mb": max(measured.peak_rss_mb or 0 for measured in load.rounds) or None,
            }
            | _with_notes(row, [Note(text=text) for text in notes])
        )


def add_gpu_ratios(rows: Sequence[Row]) -> None:
    """Each CPU row against the fastest GPU row of the same work."""

    def work(row: Row) -> Hashable:
        new_tokens = row.new_tokens if row.phase != "prefill" else None
        return (row.model.removesuffix("-hf"), row.phase, row.batch, row.context, new_tokens)

    timed = [row for row in rows if row.context and "n_depth" not in (row.extra_args or "")]
    on_gpu = sorted((row for row in timed if row.device == "cuda"), key=lambda row: row.tokens_per_s or 0)
    fastest = {work(row): row for row in on_gpu}
    for row in timed:
        if row.device == "cpu" and row.tokens_per_s and (gpu := fastest.get(work(row))) and gpu.tokens_per_s:
            row.gpu_ratio = gpu.tokens_per_s / row.tokens_per_s
            row.gpu_reference = f"{gpu.variant} on {gpu.gpu or 'a GPU'} ({gpu.machine}; {gpu.engine})"


def _describe(record: Record) -> Keys:
    result, subject, case = record.result, record.result.subject, record.result.case.flat()
    versions = result.machine.versions
    script = shown_path(record.path.with_suffix(".bash")) if result.script else None
    changes, isa, notes = subject.recipe_changes, result.executed.engine_isa, []
    if changes:
        notes.append(Note(text=f"It is not the built-in recipe of its name: {changes}."))
    if imitated := subject.stand_in_for:
        stand_in = f"A Llama-style stand-in with the matrix and cache sizes of {imitated}."
        notes.append(Note(text=stand_in, kind="method"))
    return (
        _with_notes({}, notes + result.notes)
        | {key: case.pop(key) for key in CASE_KEYS}
        | {
            "other_settings": " ".join(f"{key}={value}" for key, value in case.items()) or None,
            "users": result.case.work.users if isinstance(result.case.work.users, int) else None,
            "extra_args": shlex.join(result.case.runtime.extra_args) or None,
            "machine": "a server that ovbench cannot see"
            if result.case.device == REMOTE
            else result.machine.label,
            "status": result.status,
            "reason": result.reason,
            "int8_share": result.executed.int8_share,
            "sparse_decompression": result.executed.sparse_decompression,
            "synthetic": subject.synthetic,
            "sparsity": subject.sparsity,
            "weight_bytes": subject.weight_bytes,
            "active_weight_bytes": result.executed.active_bytes,
            "weight_bits": subject.weight_bits,
            **{key: _over_rounds(result, key, max) for key in PEAKS},
            **{key: _over_rounds(result, key, statistics.median) for key in _DURATIONS},
            "gpu": result.gpu.name if result.gpu else None,
            "gpu_driver": result.gpu.driver if result.gpu else None,
            "warnings": "\n".join(disturbances(result)) or None,
            "tool": "ovbench",
            "tool_version": result.machine.versions.get("ovbench"),
            "script": script,
            "result": record.shown_path,
            "cause": result.cause and result.cause.value,
            "cpus": ",".join(map(str, result.pinning.cpus)) if result.pinning else None,
            "numa_nodes": ",".join(map(str, result.pinning.nodes)) if result.pinning else None,
            "project": result.labels.project if result.labels else None,
            "label": result.labels.run if result.labels else None,
            "run": result.run,
            "created": result.created,
            "versions": ", ".join(f"{name} {versions[name]}" for name in _VERSIONS if name in versions)
            or None,
            "recipe_changes": changes,
            "schedule": result.schedule if result.rounds else None,
            "cut_short": result.cut_short,
            "checksum": subject.checksum,
            "imatrix": subject.imatrix,
            "has_tokenizer": subject.has_tokenizer,
            "engine_version": result.executed.engine_version,
            "kernel_path": result.executed.kernel_path,
            "engine_isa": None if isa is None else " ".join(isa),
        }
    )


def _with_notes(row: Keys, notes: Sequence[Note]) -> Keys:
    added = {"notes": notes, "method_notes": [note for note in notes if note.kind == "method"]}
    return {
        key: "\n".join(filter(None, [row.get(key), *(note.text for note in new)])) or None
        for key, new in added.items()
    }


def _over_rounds(result: Result, key: str, combine: Callable[[list[float]], float]) -> float | None:
    values = [value for measured in result.rounds if (value := getattr(measured, key))]
    return combine(values) if values else None


def _timing(result: Result, phase: str) -> Keys:
    rounds = result.samples(phase)
    energies = [samples.joules_per_token for samples in rounds if samples.joules_per_token]
    row: Keys = {
        "phase": phase,
        "latency_ms": result.latency_ms(phase),
        "tokens_per_s": statistics.median(samples.tokens_per_s for samples in rounds),
        "joules_per_token": statistics.median(energies) if energies else None,
        "ttft_ms": result.latency_ms("prefill") if "prefill" in result.phases else None,
        "rounds": len(rounds),
    }
    if phase == "decode":  # From the same median as the speed-up, so that the two agree.
        at_median = 1000 * (result.case.batch or 1) / row["latency_ms"]
        row |= {"tokens_per_s": at_median, "mean_tokens_per_s": row["tokens_per_s"]}
    if result.counts_all_tokens(phase):
        passes = sum(samples.passes / (samples.tokens_per_pass or 1) for samples in rounds)
        row |= {
            "tokens_per_pass": sum(samples.passes for samples in rounds) / passes,
            "mean_tokens_per_s": at_median,
        }
    latencies = [latency for samples in rounds for latency in samples.latencies_ms]
    if len(latencies) > len(rounds):
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        row |= {f"p{rank}_ms": percentiles[rank - 1] for rank in (50, 90, 99)}
    if (
        phase == "decode"
        and result.executed.bytes_per_pass
        and (limit := _over_rounds(result, "bandwidth", max))
    ):
        share = result.executed.bytes_per_pass / (row["latency_ms"] / 1000) / limit
        row |= {"bandwidth_gb_s": limit / 1e9, "bandwidth_share": share}
    return row

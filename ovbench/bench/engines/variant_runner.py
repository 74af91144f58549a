"""What the engines that run OpenVINO share: the graphs, the plugin's settings, and what really ran."""

import json
import math
from pathlib import Path
from typing import Any

from ovbench.console import format_bytes
from ovbench.errors import InputError, Skipped
from ovbench.files import preload, write_atomically
from ovbench.machine import available_memory
from ovbench.options import RunOptions
from ovbench.results.schema import Round
from ovbench.results.store import INPUTS_SUFFIX, Record
from ovbench.runtime.executed import SPARSE_RATE, explain_sparse_decompression, read_executed
from ovbench.runtime.ir import IR
from ovbench.runtime.runnable import Runnable
from ovbench.runtime.variant import Variant

CONFIG_FILE = "config.json"
_SPARSE_ENOUGH_TO_EXPLAIN = 0.3
_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1, "u4": 0.5}


class VariantRunner:
    def __init__(self, record: Record, variant: Variant, options: RunOptions) -> None:
        self.record = record
        self._case = record.result.case
        self._variant = variant
        self._options = options
        self._folder = record.path.with_suffix(INPUTS_SUFFIX)

    def prepare(self) -> None:
        self._case = self.record.result.case  # Pinning has settled its threads.
        try:
            self._runnable = self._open(self._variant, self._case.kernel)
            self._plan()
        except InputError as error:
            raise Skipped(str(error)) from None
        write_atomically(self._folder / CONFIG_FILE, json.dumps({"CPU": self._plugin_config()}, indent=2))
        if library := self._runnable.library:
            # A copy, so that the script outlives the cache and moves with the results.
            write_atomically(self._folder / library.name, library.read_bytes())
        self._preload()
        self._write_script_and_probe()

    def measure(self) -> Round:
        self._preload()
        return self._measure()

    def _measure(self) -> Round:
        raise NotImplementedError

    def _plan(self) -> None:
        raise NotImplementedError

    def _write_script_and_probe(self) -> None:
        raise NotImplementedError

    def _open(self, variant: Variant, kernel: str) -> Runnable:
        runnable = Runnable.open(variant, kernel, self._options.int8_form, self._options.graph_cache)
        for note in runnable.notes():
            self.record.note(note)
        if self._case.workload == "generate" and runnable.int8_form == "convolution":
            self.record.note(
                "For `generate`, its int8 layers ran as 1x1 convolutions (see --int8-form), as `ovbench "
                "export` "
                "writes them."
            )
        if self._case.workload == "step" and runnable.int8_form == "convolution" and not runnable.sparse:
            self.record.note(
                "`step` runs its int8 layers as stored, and OpenVINO's int8 MatMul is slow on this CPU. "
                "Judge "
                "by `generate`."
            )
        return runnable

    def _require_memory_for(self, *graphs: IR) -> None:
        """Also notes their weights, and records their size."""
        self._weight_files = [ir.bin for ir in graphs]
        weights = self.record.result.subject.weight_bytes = sum(ir.bin.stat().st_size for ir in graphs)
        needed, available = weights + 2 * 4 * self._cached_values(), available_memory()
        if needed > available:
            raise Skipped(
                f"Its weights and cache need at least {format_bytes(needed)}, and {format_bytes(available)} "
                "of "
                "memory is available. Free some, or use a smaller variant, --batch or --context."
            )

    def _preload(self) -> None:
        for path in self._weight_files:
            preload(path)

    def _cached_values(self) -> int:
        """In the middle of the workload."""
        case = self._case
        per_token = sum(math.prod(size or 1 for size in port.shape) for port in self._variant.ir.cache)
        return per_token * (case.batch or 1) * ((case.context or 1) + (case.new_tokens or 0) // 2)

    def _plugin_config(self) -> dict[str, str]:
        case, pinning = self._case, self.record.result.pinning
        rate = self._variant.sparse_decompression_rate
        from_case = {
            "INFERENCE_NUM_THREADS": case.threads,
            "KV_CACHE_PRECISION": case.kv_dtype,
            "NUM_STREAMS": case.streams,
            "ENABLE_HYPER_THREADING": "YES" if pinning and pinning.shares_cores else None,
        }
        return (
            ({SPARSE_RATE: str(rate)} if rate else {})
            | json.loads(case.load_config or "{}")
            | {key: str(value) for key, value in from_case.items() if value}
        )

    def _record_kernels(self, dumped_graph: Path, ir: IR, properties: dict[str, str]) -> None:
        result, audit, sparse = self.record.result, self._variant.audit, self._runnable.sparse
        result.executed = read_executed(dumped_graph, audit, len(ir.states), sparse)
        result.executed.int8_form = self._runnable.int8_form if ir.stateful else "matmul"
        rate = float(properties.get(SPARSE_RATE, 1))
        if not sparse and (rate < 1 or audit.sparsity >= _SPARSE_ENOUGH_TO_EXPLAIN):
            result.executed.sparse_decompression = explain_sparse_decompression(
                result.executed, audit, rate, result.machine
            )
        self._linear_bytes = self._runnable.linear_bytes(ir)

    def _record_compiled(self, properties: dict[str, str]) -> None:
        """The row must say what ran, whatever was asked for."""
        executed = self.record.result.executed
        executed.properties = properties
        compiled: dict[str, Any] = {
            "inference_precision": properties["INFERENCE_PRECISION_HINT"],
            "threads": int(properties["INFERENCE_NUM_THREADS"]),
            "streams": int(properties["NUM_STREAMS"]),
            "hint": properties["PERFORMANCE_HINT"].lower(),
        }
        if self._case.workload == "generate":
            types = [properties[f"{part}_CACHE_PRECISION"] for part in ("KEY", "VALUE")]
            if not executed.fused_attention:
                types = [compiled["inference_precision"]] * 2
                self.record.note(
                    "OpenVINO did not fuse this graph's attention, which slows decoding. A newer export "
                    "may help."
                )
            compiled["kv_dtype"] = "/".join(dict.fromkeys(types))
            cache_bytes = self._cached_values() * sum(_CACHE_BYTES.get(name, 1) for name in types) / 2
            executed.bytes_per_pass = self._linear_bytes + int(cache_bytes)
        for key, value in compiled.items():
            asked = getattr(self._case, key)
            if asked not in (None, value):
                self.record.note(f"It ran with {key} {value}, not {asked}.")
        self._note_emulation(compiled["inference_precision"])
        if properties.get("PERF_COUNT") == "YES":
            self.record.note("Profiling was on, which slows it.")
        self.record.correct(**compiled)

    def _note_emulation(self, precision: str) -> None:
        result = self.record.result
        if not result.machine.computes_in(precision):
            self.record.note(f"This CPU has no {precision} arithmetic, so OpenVINO emulates it.")
        stored = {layer.weight_type for layer in self._variant.audit.layers}
        for name in sorted(stored & {"f16", "bf16"} - {precision}):
            can = result.machine.computes_in(name)
            cause = (
                f"--inference-precision {name} computes in it"
                if can
                else f"this CPU has no {name} arithmetic"
            )
            self.record.note(f"Its {name} weights are widened, and the arithmetic is {precision}: {cause}.")
        for name in sorted(stored - {"f32", precision} - set(result.executed.weight_types)):
            self.record.note(
                f"OpenVINO replaced its {name} weights by {' and '.join(result.executed.weight_types)}."
            )

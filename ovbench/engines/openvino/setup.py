"""A variant on its way to being timed in OpenVINO: its graphs, the plugin's settings, and what really ran."""

import json
from abc import abstractmethod
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.executed import SPARSE_RATE, explain_sparse_decompression, read_executed
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.ir import IR
from ovbench.artifacts.variant import Variant
from ovbench.engines.base import Job, Setup
from ovbench.engines.commands import Values
from ovbench.engines.sessions import Session
from ovbench.models.sizes import cache_bytes, memory_to_run, state_bytes
from ovbench.results.schema import Kind
from ovbench.system.errors import InputError, Skipped
from ovbench.system.files import write_atomically
from ovbench.system.machine import this_machine
from ovbench.system.scratch import scratch_folder

CONFIG_FILE = "config.json"
_SPARSE_ENOUGH_TO_EXPLAIN = 0.3
_LEAST_BYTES_FOR_HUGE_PAGES = 50_000_000
RUNTIME_BYTES, _REPACKED = 300_000_000, 1.05


def open_graphs(job: Job[Variants], variant: Variant, kernel: str, int8_form: str | None) -> GraphSet:
    try:
        return GraphSet.open(variant, kernel, int8_form, job.workspace.graph_cache)
    except InputError as error:
        raise Skipped(str(error)) from None


class VariantSetup(Setup[Variants]):
    _graph: IR  # That of `step`, or of decoding.

    def __init__(self, job: Job[Variants], int8_form: str | None) -> None:
        super().__init__(job)
        self._case, self._variant, self._int8_form = job.case, job.artifact.parts[-1], int8_form
        self._note = self.findings.note
        self._cached_values = self._variant.ir.cached_values

    def prepare(self) -> None:
        try:
            self._graph_set = self._open_graphs(self._variant, self._case.kernel)
            self._plan()
        except InputError as error:
            raise Skipped(str(error)) from None
        write_atomically(self.job.folder / CONFIG_FILE, json.dumps({"CPU": self._plugin_config()}, indent=2))
        if library := self._graph_set.library:
            # A copy, so that the script outlives the cache and moves with the results.
            write_atomically(self.job.folder / library.name, library.read_bytes())

    def memory_needed(self) -> int:
        """OpenVINO copies the weights into its own layout."""
        return RUNTIME_BYTES + self._memory_beside(int(_REPACKED * (self.findings.weight_bytes or 0)))

    def _memory_beside(self, weights: int) -> int:
        return memory_to_run(weights, self._variant.config, self._case, self._cached_values)

    def learn_from(self, session: Session) -> None:
        assert session.worker
        weights, huge = self.findings.weight_bytes or 0, session.worker.file_bytes_in_huge_pages()
        if (
            self._graph_set.our_kernel
            and weights >= _LEAST_BYTES_FOR_HUGE_PAGES
            and (huge or 0) < weights / 2
        ):
            self._note(
                "Linux did not map its packed weights in huge pages, which can slow decoding by a quarter. "
                "That depends on its version and on the file system."
            )

    @abstractmethod
    def _plan(self) -> None: ...

    def _ask_for_kernels(self, session: Session) -> None:
        assert session.worker
        with scratch_folder() as scratch:
            session.worker.call("dump_graph", str(scratch / "executed.xml"))
            self._take_kernels((scratch / "executed.xml").read_text(), session.report()["properties"])

    def _require_one_stream(self) -> None:
        if self._case.runtime.hint != "latency" or (self._case.runtime.streams or 1) > 1:
            raise Skipped(
                "It runs one request at a time. Use --batch for more sequences at once, "
                "or benchmark_app's `step` for streams."
            )

    def _open_graphs(self, variant: Variant, kernel: str) -> GraphSet:
        graph_set = open_graphs(self.job, variant, kernel, self._int8_form)
        self.findings.notes += graph_set.notes()
        if self._case.kind is not Kind.STEP and graph_set.int8_form == "convolution":
            self._note(
                f"For `{self._case.workload}`, its int8 layers ran as 1x1 convolutions (see --int8-form), "
                "as `ovbench export` writes them.",
                "method",
            )
        if self._case.kind is Kind.STEP and graph_set.int8_form == "convolution" and not graph_set.our_kernel:
            self._note(
                "`step` runs its int8 layers as stored, and OpenVINO's int8 MatMul is slow on this CPU. "
                "Judge by `generate`."
            )
        return graph_set

    def _use_graphs(self, graph: IR, *others: IR) -> None:
        self._graph, self._weight_files = graph, [ir.bin for ir in (graph, *others)]
        self.findings.weight_bytes = sum(path.stat().st_size for path in self._weight_files)

    def _model_flags(self) -> Values:
        library = self._graph_set.library
        return {
            "--model": self._graph.xml,
            "--config": CONFIG_FILE,
            "--vocabulary": self._variant.vocabulary or 2,
            "--extension": self.job.folder / library.name if library else None,
        }

    def _preload(self) -> None:
        self.job.preload(self._weight_files)

    def _plugin_config(self) -> dict[str, str]:
        case, pinning, rate = self._case, self.job.pinning, self._variant.sparse_decompression_rate
        from_case = {
            "PERFORMANCE_HINT": str(case.runtime.hint).upper(),
            "INFERENCE_PRECISION_HINT": case.inference_precision,
            "INFERENCE_NUM_THREADS": case.threads,
            "KV_CACHE_PRECISION": case.kv_dtype,
            "NUM_STREAMS": case.runtime.streams,
            "ENABLE_HYPER_THREADING": "YES" if pinning and pinning.shares_cores else None,
        }
        return (
            ({SPARSE_RATE: str(rate)} if rate else {})
            | json.loads(case.runtime.load_config or "{}")
            | {key: str(value) for key, value in from_case.items() if value}
        )

    def _take_kernels(self, dumped_graph: str, properties: dict[str, str]) -> None:
        ir, audit, our_kernel = self._graph, self._variant.audit, self._graph_set.our_kernel
        executed = self.findings.executed = read_executed(dumped_graph, audit, len(ir.states), our_kernel)
        executed.int8_form = self._graph_set.int8_form if ir.stateful else "matmul"
        rate = float(properties.get(SPARSE_RATE, 1))
        if not our_kernel and (rate < 1 or audit.sparsity >= _SPARSE_ENOUGH_TO_EXPLAIN):
            executed.sparse_decompression = explain_sparse_decompression(
                executed, audit, rate, this_machine()
            )
        if any(layer.experts > 1 for layer in audit.layers):
            executed.active_bytes = self._graph_set.linear_bytes(ir)
            if not our_kernel and "GatherMatmul" not in dumped_graph:
                self._note("OpenVINO ran every expert, and not only the chosen ones.")

    def take_report(self, report: dict[str, Any]) -> None:
        """The row must say what ran, whatever was asked for."""
        case, executed = self._case, self.findings.executed
        properties = executed.properties = report["properties"]
        precision = properties["INFERENCE_PRECISION_HINT"]
        compiled: dict[str, Any] = {
            "inference_precision": precision,
            "threads": int(properties["INFERENCE_NUM_THREADS"]),
            "hint": properties["PERFORMANCE_HINT"].lower(),
            "streams": int(properties["NUM_STREAMS"]),
        }
        if case.kind is not Kind.STEP:
            types = [properties[f"{part}_CACHE_PRECISION"] for part in ("KEY", "VALUE")]
            if not executed.fused_attention:
                types = [precision] * 2
                self._note(
                    "OpenVINO did not fuse this graph's attention, which slows decoding. "
                    "A newer export may help."
                )
            compiled["kv_dtype"] = "/".join(dict.fromkeys(types))
        if case.batch and case.context and case.new_tokens:
            midway = case.batch * (case.context + case.new_tokens // 2)
            weights = self._graph_set.linear_bytes(self._graph, case.batch, precision)
            executed.bytes_per_pass = weights + cache_bytes(self._cached_values, midway, *types)
            executed.bytes_per_pass += 2 * case.batch * state_bytes(self._variant.config)
        self._note_emulation(precision)
        for key, value in compiled.items():
            if (asked := case.flat()[key]) not in (None, value):
                self._note(f"It ran with {key} {value}, not {asked}.")
        if properties.get("PERF_COUNT") == "YES":
            self._note("Profiling was on, which slows it.")
        self.findings.correct(**compiled)

    def _note_emulation(self, precision: str) -> None:
        computes_in, taken = this_machine().computes_in, self.findings.executed.weight_types
        if not computes_in(precision):
            self._note(f"This CPU has no {precision} arithmetic, so OpenVINO emulates it.")
        stored = {layer.weight_type for layer in self._variant.audit.layers}
        for name in sorted(stored & {"f16", "bf16"} - {precision}):
            remedy = f"--inference-precision {name} computes in it"
            cause = remedy if computes_in(name) else f"this CPU has no {name} arithmetic"
            self._note(
                f"Its {name} weights are widened, and the arithmetic is {precision}: {cause}.", "method"
            )
        for name in sorted(stored - {"f32", precision} - set(taken)):
            self._note(f"OpenVINO replaced its {name} weights by {' and '.join(taken)}.")

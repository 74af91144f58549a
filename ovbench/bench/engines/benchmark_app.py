"""Times a case with OpenVINO's benchmark_app."""

import json
import math
import shutil
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovbench.bench.engines import extra_args
from ovbench.bench.engines.input_files import write_inputs
from ovbench.bench.engines.runner import ProgramFailed, Skipped
from ovbench.bench.scripts import Argument, Command, Joined, Program, write_script
from ovbench.bench.shapes import ShapeGroup, data_shape_entries, decode_groups, shape_group, step_group
from ovbench.child import Finished, describe_exit, run_command
from ovbench.console import format_bytes
from ovbench.errors import InputError, OvbenchError
from ovbench.files import write_atomically
from ovbench.kernels.build import KernelUnavailable
from ovbench.machine import available_memory
from ovbench.options import RunOptions
from ovbench.results.benchmark_app_log import Log, failure_cause, parse_log
from ovbench.results.schema import Phase, Round, Samples
from ovbench.results.store import INPUTS_SUFFIX, Record
from ovbench.runtime.executed import SPARSE_RATE, explain_sparse_decompression, read_executed
from ovbench.runtime.inputs import Pass
from ovbench.runtime.ir import IR
from ovbench.runtime.runnable import Runnable
from ovbench.runtime.variant import Variant

_CONFIG_FILE = "config.json"
_LEAST_PASSES = {"step": 5, "prefill": 1}
_ONCE_THROUGH = [["-api", "async"], ["-nireq", "1"], ["-niter", "1"], ["-no_warmup"], ["-pcseq"]]
_SPARSE_ENOUGH_TO_EXPLAIN = 0.3


class BenchmarkAppRunner:
    def __init__(self, record: Record, variant: Variant, options: RunOptions) -> None:
        self.record = record
        self._case = record.result.case
        self._variant = variant
        self._options = options
        self._folder = record.path.with_suffix(INPUTS_SUFFIX)
        self._user_flags = extra_args.split_flags(self._case.extra_args)
        self._commands: dict[Phase, tuple[Command, Sequence[ShapeGroup]]] = {}

    def prepare(self) -> None:
        self._require_memory()
        try:
            self._runnable = Runnable.open(
                self._variant, self._case.kernel, self._options.int8_form, self._options.graph_cache
            )
            self.record.result.notes += self._runnable.notes()
            ir, probe_groups = self._plan_step() if self._case.workload == "step" else self._plan_generate()
        except (InputError, KernelUnavailable) as error:
            raise Skipped(str(error)) from None
        write_atomically(self._folder / _CONFIG_FILE, json.dumps({"CPU": self._plugin_config()}, indent=2))
        if library := self._runnable.library:
            # A copy, so that the script outlives the cache and moves with the results.
            write_atomically(self._folder / library.name, library.read_bytes())
            self.record.result.subject.weight_bytes = ir.bin.stat().st_size
        write_script(
            self.record,
            find_benchmark_app(),
            [command for command, _ in self._commands.values()],
            self._folder,
            self._variant,
        )
        self._probe(ir, probe_groups)

    def measure(self) -> Round:
        phases, runs = {}, []
        for phase, (command, groups) in self._commands.items():
            finished, log = self._run(command)
            phases[phase] = (
                _decode_samples(log, groups)
                if phase == "decode"
                else _repeated_samples(log, groups[0].forward)
            )
            runs.append(finished)
            if phase != "prefill":
                self._record_compiled(log)
        peak = max((run.peak_rss_mb for run in runs if run.peak_rss_mb), default=None)
        return Round(phases=phases, peak_rss_mb=peak, log="\n".join(run.output for run in runs))

    def _plan_step(self) -> tuple[IR, list[ShapeGroup]]:
        ir, case = self._runnable.graph("stored"), self._case
        assert case.batch and case.context
        group = step_group(ir, case.batch, case.context, case.data_shape)
        forward = group.forward
        self._correct(
            batch=forward.batch, context=forward.past + forward.tokens, kv_dtype=ir.cache[0].element_type
        )
        comment = (
            f"Step: {forward.tokens} new after {forward.past} cached tokens, which are passed as inputs."
        )
        self._add("step", comment, ir, [group], self._repeating("step"))
        return ir, [group]

    def _plan_generate(self) -> tuple[IR, list[ShapeGroup]]:
        case = self._case
        assert case.batch and case.context and case.new_tokens
        if case.hint != "latency" or (case.streams or 1) > 1:
            raise InputError(
                "benchmark_app decodes on one request only, so throughput mode and streams cannot time "
                "`generate`. "
                "Use --workload step, or --batch for more sequences at once."
            )
        if self._runnable.int8_form == "convolution":
            self._note(
                "For `generate`, its int8 layers ran as 1x1 convolutions (see --int8-form), as `ovbench "
                "export` writes them."
            )
        prefill, stateful = map(self._runnable.graph, ("prefill", "stateful"))
        comment = f"Prefill: {case.context} tokens on an empty cache, warm, with logits for the last one."
        self._add(
            "prefill",
            comment,
            prefill,
            [shape_group(prefill.inputs, Pass(case.batch, case.context, 0))],
            self._repeating("prefill"),
        )
        comment = (
            "Decode, with the cache inside the model. benchmark_app starts at group 2 and runs group 1 last. "
            "Groups 2 and 3 are the prompt; each other group is one timed token. Read those, not the totals."
        )
        kept = [
            flag for flag in self._user_flags if extra_args.flag_name(flag) not in extra_args.BREAKS_SEQUENCE
        ]
        if left_out := [flag[0] for flag in self._user_flags if flag not in kept]:
            self._note(f"Decoding runs exactly once on one request, so it did not get {', '.join(left_out)}.")
        self._add(
            "decode",
            comment,
            stateful,
            decode_groups(stateful.inputs, case.batch, case.context, case.new_tokens),
            [*_ONCE_THROUGH, *kept],
        )
        return stateful, decode_groups(stateful.inputs, case.batch, min(case.context, 4), 2)

    def _repeating(self, phase: Phase) -> list[list[str]]:
        if any(extra_args.flag_name(flag) in extra_args.DURATION for flag in self._user_flags):
            return self._user_flags
        # benchmark_app goes on until both limits are met.
        seconds = [["-t", str(self._options.seconds)]] if self._options.seconds else []
        return [*seconds, ["-niter", str(_LEAST_PASSES[phase])], *self._user_flags]

    def _add(
        self, phase: Phase, comment: str, ir: IR, groups: Sequence[ShapeGroup], flags: list[list[str]]
    ) -> None:
        self._commands[phase] = (Command(comment, [*self._model_flags(phase, ir, groups), *flags]), groups)

    def _model_flags(self, name: str, ir: IR, groups: Sequence[ShapeGroup]) -> list[Sequence[Argument]]:
        case, library = self._case, self._runnable.library
        files = write_inputs(self._folder, name, ir.inputs, groups, self._variant.vocabulary or 2)
        return [
            ["-m", ir.xml],
            ["-d", "CPU"],
            *([["-extensions", f"./{library.name}"]] if library else []),
            ["-data_shape", Joined(f"{name}_shapes", data_shape_entries(groups))],
            ["-i", Joined(f"{name}_inputs", files)],
            ["-layout", "[...]"],  # Else a cache with few heads is taken for an image, and made u8.
            ["-hint", str(case.hint)],
            ["-infer_precision", str(case.inference_precision)],
            ["-load_config", _CONFIG_FILE],
            *([["-api", "async"]] if (case.streams or 1) > 1 else []),
        ]

    def _plugin_config(self) -> dict[str, str]:
        case = self._case
        rate = self._variant.sparse_decompression_rate
        from_case = {
            "INFERENCE_NUM_THREADS": case.threads,
            "KV_CACHE_PRECISION": case.kv_dtype,
            "NUM_STREAMS": case.streams,
        }
        return (
            ({SPARSE_RATE: str(rate)} if rate else {})
            | json.loads(case.load_config or "{}")
            | {key: str(value) for key, value in from_case.items() if value}
        )

    def _probe(self, ir: IR, groups: Sequence[ShapeGroup]) -> None:
        """A run of its own, since dumping the execution graph turns profiling on."""
        result, audit = self.record.result, self._variant.audit
        user_flags = [
            flag for flag in self._user_flags if extra_args.flag_name(flag) not in extra_args.BREAKS_SEQUENCE
        ]
        with tempfile.TemporaryDirectory(prefix="ovbench-") as scratch:
            graph = Path(scratch, "executed.xml")
            flags = [
                *self._model_flags("probe", ir, groups),
                *user_flags,
                *_ONCE_THROUGH,
                ["-exec_graph_path", str(graph)],
            ]
            try:
                _, log = self._run(Command("", flags))
            finally:
                shutil.rmtree(self._folder / "probe")
            result.executed = read_executed(graph, audit, len(ir.states), self._runnable.sparse)
        rate = float(log.properties.get(SPARSE_RATE, 1))
        if not self._runnable.sparse and (rate < 1 or audit.sparsity >= _SPARSE_ENOUGH_TO_EXPLAIN):
            result.executed.sparse_decompression = explain_sparse_decompression(
                result.executed, audit, rate, result.machine
            )

    def _record_compiled(self, log: Log) -> None:
        """The row must say what ran, whatever was asked for."""
        result, properties = self.record.result, log.properties
        result.executed.properties = properties
        compiled: dict[str, Any] = {
            "inference_precision": properties["INFERENCE_PRECISION_HINT"],
            "threads": int(properties["INFERENCE_NUM_THREADS"]),
            "streams": int(properties["NUM_STREAMS"]),
            "hint": properties["PERFORMANCE_HINT"].lower(),
        }
        if result.executed.fused_attention:
            compiled["kv_dtype"] = "/".join(
                dict.fromkeys(properties[f"{part}_CACHE_PRECISION"] for part in ("KEY", "VALUE"))
            )
        elif self._case.workload == "generate":
            compiled["kv_dtype"] = compiled["inference_precision"]
            self._note(
                "OpenVINO did not fuse this graph's attention, which slows decoding. A newer export may help."
            )
        for key, value in compiled.items():
            asked = getattr(self._case, key)
            if asked not in (None, value):
                self._note(f"It ran with {key} {value}, not {asked}.")
        if properties.get("PERF_COUNT") == "YES":
            self._note("Profiling was on, which slows it.")
        self._correct(**compiled)

    def _require_memory(self) -> None:
        case, ir = self._case, self._variant.ir
        per_token = sum(math.prod(size or 1 for size in port.shape) for port in ir.cache)
        needed = ir.bin.stat().st_size + 2 * 4 * per_token * (case.batch or 1) * (case.context or 1)
        if needed > available_memory():
            raise Skipped(
                f"Its weights and cache need at least {format_bytes(needed)}, and "
                f"{format_bytes(available_memory())} "
                "of memory is available. Free some, or use a smaller variant, --batch or --context."
            )

    def _run(self, command: Command) -> tuple[Finished, Log]:
        finished = run_command(
            [str(find_benchmark_app().path), *command.arguments(self._folder)], self._folder
        )
        log = parse_log(finished.output) if finished.exit_code == 0 else None
        if log is None:
            outcome = describe_exit(finished.exit_code) if finished.exit_code else "printed no timings"
            cause = failure_cause(finished.output)
            raise ProgramFailed(
                f"benchmark_app {outcome}" + (f": {cause}" if cause else "."), finished.output
            )
        return finished, log

    def _correct(self, **keys: Any) -> None:
        self.record.result.case = self.record.result.case.model_copy(update=keys)

    def _note(self, note: str) -> None:
        if note not in self.record.result.notes:
            self.record.result.notes.append(note)


def find_benchmark_app() -> Program:
    """The one that belongs to this installation's OpenVINO, whether or not its folder is on PATH."""
    remedy = "Install OpenVINO with `pip install openvino`."
    found = shutil.which("benchmark_app", path=sysconfig.get_path("scripts")) or shutil.which("benchmark_app")
    if not found:
        raise OvbenchError(f"benchmark_app was not found. {remedy}")
    return Program("benchmark_app", "BENCHMARK_APP", Path(found), remedy)


def _repeated_samples(log: Log, forward: Pass) -> Samples:
    pass_ms = log.median_ms if log.requests == 1 else log.duration_ms / log.count
    return Samples(
        latencies_ms=[log.median_ms],
        passes=log.count,
        tokens_per_s=1000 * forward.batch * forward.tokens / pass_ms,
    )


def _decode_samples(log: Log, groups: Sequence[ShapeGroup]) -> Samples:
    if not log.count == len(log.group_medians_ms) == len(groups):
        raise OvbenchError(
            f"benchmark_app ran {log.count} passes instead of {len(groups)}, so its cache was stale."
        )
    last, _, _, *earlier = log.group_medians_ms
    steps = [*earlier, last]
    return Samples(
        latencies_ms=steps,
        passes=len(steps),
        tokens_per_s=1000 * groups[0].forward.batch * len(steps) / sum(steps),
    )

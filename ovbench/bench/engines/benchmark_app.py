"""Times a case with OpenVINO's benchmark_app."""

import shutil
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ovbench.bench.energy import Trace, cpu_meter
from ovbench.bench.engines import extra_args
from ovbench.bench.engines.input_files import write_inputs
from ovbench.bench.engines.runner import ProgramFailed
from ovbench.bench.engines.variant_runner import CONFIG_FILE, VariantRunner
from ovbench.bench.scripts import Argument, Command, Joined, Program, write_script
from ovbench.bench.shapes import ShapeGroup, data_shape_entries, decode_groups, shape_group, step_group
from ovbench.child import Finished, describe_exit, run_command
from ovbench.errors import InputError, OvbenchError
from ovbench.options import RunOptions
from ovbench.results.benchmark_app_log import Log, failure_cause, parse_log
from ovbench.results.schema import Phase, Round, Samples
from ovbench.results.store import Record
from ovbench.runtime.inputs import Pass
from ovbench.runtime.ir import IR
from ovbench.runtime.variant import Variant

_END_OF_TIMING = b"[Step 11/11]"
_LEAST_PASSES = {"step": 5, "prefill": 1}
_ONCE_THROUGH = [["-api", "async"], ["-nireq", "1"], ["-niter", "1"], ["-no_warmup"], ["-pcseq"]]


class BenchmarkAppRunner(VariantRunner):
    def __init__(self, record: Record, variant: Variant, options: RunOptions) -> None:
        super().__init__(record, variant, options)
        self._user_flags = extra_args.split_flags(self._case.extra_args)
        self._commands: dict[Phase, tuple[Command, Sequence[ShapeGroup]]] = {}

    def _measure(self) -> Round:
        phases, runs = {}, []
        for phase, (command, groups) in self._commands.items():
            trace = Trace(meter, _END_OF_TIMING) if (meter := cpu_meter()) else None
            finished, log = self._run(command, trace)
            forward = groups[0].forward
            samples = _decode_samples(log, groups) if phase == "decode" else _repeated_samples(log, forward)
            timed_ms = sum(samples.latencies_ms) if phase == "decode" else log.duration_ms
            if trace and (joules := trace.joules_of_last(timed_ms / 1000)):
                samples.joules_per_token = joules / (samples.passes * forward.batch * forward.tokens)
            phases[phase] = samples
            runs.append(finished)
        self._record_compiled(log.properties)
        return Round(
            phases=phases,
            peak_rss_mb=max((run.peak_rss_mb for run in runs if run.peak_rss_mb), default=None),
            load_ms=log.load_ms,
            compile_ms=log.compile_ms,
            log="\n".join(run.output for run in runs),
        )

    def _plan(self) -> None:
        self._require_memory_for(self._runnable.graph("stored"))
        self._probed = self._plan_step() if self._case.workload == "step" else self._plan_generate()

    def _write_script_and_probe(self) -> None:
        commands = [command for command, _ in self._commands.values()]
        write_script(self.record, find_benchmark_app(), commands, self._folder, [self._variant])
        self._probe(*self._probed)

    def _plan_step(self) -> tuple[IR, list[ShapeGroup]]:
        ir, case = self._runnable.graph("stored"), self._case
        assert case.batch and case.context
        group = step_group(ir, case.batch, case.context, case.data_shape)
        forward = group.forward
        self.record.correct(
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
            self.record.note(
                f"Decoding runs exactly once on one request, so it did not get {', '.join(left_out)}."
            )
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
            ["-load_config", CONFIG_FILE],
            *([["-api", "async"]] if (case.streams or 1) > 1 else []),
        ]

    def _probe(self, ir: IR, groups: Sequence[ShapeGroup]) -> None:
        """A run of its own, since dumping the execution graph turns profiling on."""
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
            self._record_kernels(graph, ir, log.properties)

    def _run(self, command: Command, trace: Trace | None = None) -> tuple[Finished, Log]:
        arguments = [
            *self.record.pinning_command,
            str(find_benchmark_app().path),
            *command.arguments(self._folder),
        ]
        finished = run_command(arguments, self._folder, trace.sample if trace else None)
        log = parse_log(finished.output) if finished.exit_code == 0 else None
        if log is None:
            outcome = describe_exit(finished.exit_code) if finished.exit_code else "printed no timings"
            cause = failure_cause(finished.output)
            raise ProgramFailed(
                f"benchmark_app {outcome}" + (f": {cause}" if cause else "."), finished.output
            )
        return finished, log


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

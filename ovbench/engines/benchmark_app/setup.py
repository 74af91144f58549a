"""The commands that time a case in benchmark_app, and their samples."""

import contextlib
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.engines.base import Job
from ovbench.engines.benchmark_app import extra_args
from ovbench.engines.benchmark_app.input_files import write_inputs
from ovbench.engines.benchmark_app.session import LAUNCHER, PausedBenchmarkApp
from ovbench.engines.commands import Argument, Command, Figure, Joined, Program, Script
from ovbench.engines.openvino.setup import CONFIG_FILE, VariantSetup
from ovbench.engines.shapes import ShapeGroup, data_shape_entries, decode_groups, shape_group, step_group
from ovbench.errors import InputError, OvbenchError, ProgramFailed
from ovbench.results.benchmark_app_log import Log, failure_cause, parse_log
from ovbench.results.schema import Phase, Round, Samples
from ovbench.runtime.inputs import Pass, Shape, input_shape
from ovbench.runtime.ir import IR
from ovbench.system.energy import Trace, cpu_meter
from ovbench.system.files import hash_json, relative_path
from ovbench.system.processes import Finished, cause_of_exit, describe_exit, run_command
from ovbench.system.workers import started_worker

_END_OF_TIMING = b"[Step 11/11]"
_EXPENSIVE_PRODUCTS = 5e11  # For each thread: a prompt of several seconds.
_WARMING_TOKENS = 64
_LEAST_PASSES = {"step": 5, "prefill": 1}
_ONCE_THROUGH = [["-api", "async"], ["-nireq", "1"], ["-niter", "1"], ["-no_warmup"], ["-pcseq"]]


class BenchmarkAppSetup(VariantSetup):
    _is_sampled = False
    _idle_mb = 0.0

    def __init__(self, job: Job, int8_form: str | None) -> None:
        super().__init__(job, int8_form)
        self._user_flags = [
            [flag[0], *(str(self._passable(Path(value))) for value in flag[1:])]
            if extra_args.takes_path(flag)
            else flag
            for flag in extra_args.split_flags(job.case.extra_args)
        ]
        self._sequence_flags = [
            flag for flag in self._user_flags if extra_args.flag_name(flag) not in extra_args.BREAKS_SEQUENCE
        ]
        self._commands: dict[Phase, tuple[Command, Sequence[ShapeGroup]]] = {}

    def tokens_a_pass(self, phase: Phase) -> int:
        forward = self._commands[phase][1][0].forward  # --data-shape can give `step` several.
        return forward.batch * forward.tokens

    def why_no_turns(self) -> str | None:
        whole = [
            flag[0] for flag in self._user_flags if extra_args.flag_name(flag) in extra_args.NEEDS_WHOLE_RUN
        ]
        return f"{whole[0]} needs benchmark_app to run from start to end" if whole else None

    @contextlib.contextmanager
    def open(self, phase: Phase | None = None) -> Iterator[PausedBenchmarkApp]:
        """Prefill and decoding are two graphs, so a session has one of them."""
        assert phase
        self._preload()
        command, groups = self._commands[phase]
        untimed = {
            index: self._cache_after(group) for index, group in enumerate(groups) if not group.is_timed
        }
        products = sum(
            layer.parameters * layer.share_read(1) for layer in self._variant.audit.layers
        ) * self.tokens_a_pass(phase)
        is_expensive = phase == "prefill" and products > _EXPENSIVE_PRODUCTS * (self._case.threads or 1)
        arguments = [*command.arguments(self.job.folder), *["-no_warmup"] * is_expensive]
        words = self.job.command(sys.executable, "-m", LAUNCHER, *arguments)
        with started_worker("benchmark_app", words, self.job.folder, failure_cause) as worker:
            yield PausedBenchmarkApp(
                worker, len(groups) - len(untimed), untimed, _WARMING_TOKENS if is_expensive else None
            )

    def _cache_after(self, group: ShapeGroup) -> dict[str, Shape] | None:
        """None where the pass itself must run: to warm up, or as the cache cannot be set."""
        forward, states = group.forward, self._graph.states
        if forward.tokens == 1 or not self._can_set_cache:
            return None
        return {
            port.name: input_shape(port, Pass(forward.batch, 1, forward.past + forward.tokens))
            for port in states
        }

    def run_round(self) -> Round:
        """The script's own commands, with nothing around benchmark_app."""
        self._preload()
        phases, runs = {}, []
        for phase, (command, groups) in self._commands.items():
            meter = None if phase == "decode" and self._is_sampled else cpu_meter()
            trace = Trace(meter, _END_OF_TIMING) if meter else None
            finished, log = self._run(command, trace)
            forward = groups[0].forward
            samples = _decode_samples(log, groups) if phase == "decode" else _repeated_samples(log, forward)
            timed_ms = sum(samples.latencies_ms) if phase == "decode" else log.duration_ms
            if trace and (joules := trace.joules_of_last(timed_ms / 1000)):
                samples.joules_per_token = joules / (samples.passes * forward.batch * forward.tokens)
            phases[phase] = samples
            runs.append(finished)
        self.take_report({"properties": log.properties})
        return Round(
            phases=phases,
            peak_rss_mb=max(
                (round(run.peak_rss_mb - self._idle_mb, 1) for run in runs if run.peak_rss_mb), default=None
            ),
            load_ms=log.load_ms,
            compile_ms=log.compile_ms,
            log="\n".join(run.output for run in runs),
        )

    def _plan(self) -> Script:
        self._require_memory_for(self._graph_set.graph("stored"))
        self._graph = self._plan_step() if self._case.workload == "step" else self._plan_generate()
        commands = [command for command, _ in self._commands.values()]
        return Script(find_benchmark_app(), commands, [self._variant])

    def _plan_step(self) -> IR:
        ir, case = self._graph_set.graph("stored"), self._case
        assert case.batch and case.context
        group = step_group(ir, case.batch, case.context, case.data_shape)
        forward = group.forward
        self.findings.correct(kv_dtype=ir.cache[0].element_type)
        comment = (
            f"Step: {forward.tokens} new after {forward.past} cached tokens, which are passed as inputs."
        )
        self._add("step", comment, ir, [group], self._repeating("step"))
        return ir

    def _plan_generate(self) -> IR:
        case = self._case
        assert case.batch and case.context and case.new_tokens
        if case.hint != "latency" or (case.streams or 1) > 1:
            raise InputError(
                "benchmark_app decodes on one request only, so throughput mode and streams cannot time "
                "`generate`. Use --workload step, or --batch for more sequences at once."
            )
        prefill, stateful = map(self._graph_set.graph, ("prefill", "stateful"))
        comment = f"Prefill: {case.context} tokens on an empty cache, warm, with logits for the last one."
        prompt = shape_group(prefill.inputs, Pass(case.batch, case.context, 0))
        self._add("prefill", comment, prefill, [prompt], self._repeating("prefill"))
        comment = (
            "Decode, with the cache inside the model. benchmark_app starts at group 2 and runs group 1 last. "
            "Groups 2 and 3 are the prompt; each other group is one timed token. Read those, not the totals."
        )
        if left_out := [flag[0] for flag in self._user_flags if flag not in self._sequence_flags]:
            self._note(f"Decoding runs exactly once on one request, so it did not get {', '.join(left_out)}.")
        groups = decode_groups(stateful.inputs, case.batch, case.context, case.new_tokens)
        if (timed := sum(group.is_timed for group in groups)) < case.new_tokens - 1:
            self._note(
                f"benchmark_app timed {timed} of the {case.new_tokens:,} tokens, in evenly spaced spans. "
                "--engine openvino times them all."
            )
            comment += " A group of several tokens, and the next, only fill the cache between spans."
            self._is_sampled = True
        self._add("decode", comment, stateful, groups, [*_ONCE_THROUGH, *self._sequence_flags])
        return stateful

    def _repeating(self, phase: Phase) -> list[list[str]]:
        if any(extra_args.flag_name(flag) in extra_args.DURATION for flag in self._user_flags):
            return self._user_flags
        # benchmark_app goes on until both limits are met.
        seconds = [["-t", str(self.job.seconds)]] if self.job.seconds else []
        return [*seconds, ["-niter", str(_LEAST_PASSES[phase])], *self._user_flags]

    def _add(
        self, phase: Phase, comment: str, ir: IR, groups: Sequence[ShapeGroup], flags: list[list[str]]
    ) -> None:
        # The first median is of all passes, and one for each group follows.
        untimed = " ".join(str(at) for at, group in enumerate(groups, 2) if not group.is_timed)
        chosen = f'!index(" 1 {untimed} ", " " n " ")' if phase == "decode" else "n == 1"
        figure = Figure(
            phase, f"""awk '/Median:/ {{ n++; if ({chosen}) print $(NF-1) / ($NF == "us" ? 1000 : 1) }}'"""
        )
        self._commands[phase] = (
            Command(comment, [*self._model_flags(phase, ir, groups), *flags], [figure]),
            groups,
        )

    def _model_flags(self, name: str, ir: IR, groups: Sequence[ShapeGroup]) -> list[Sequence[Argument]]:
        case, library = self._case, self._graph_set.library
        files = write_inputs(self.job.folder, name, ir.inputs, groups, self._variant.vocabulary or 2)
        return [
            ["-m", self._passable(ir.xml)],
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

    def _passable(self, path: Path) -> Argument:
        """benchmark_app fails on an argument with two `=`. Such a folder is reached through a link."""
        if str(path.resolve()).count("=") < 2:
            return path
        link = self.job.folder / f"link-{hash_json(str(path.parent))[:8]}"
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(relative_path(path.parent, link.parent))
        return f"{link.name}/{path.name}"

    def probe(self) -> None:
        """A plain run cannot be asked for its graph, or told apart from its loading."""
        with self.open("step" if self._case.workload == "step" else "decode") as session:
            session.ready()
            session.next_token()
            self.learn_from(session)
            self._idle_mb = session.worker.idle_mb()

    def _run(self, command: Command, trace: Trace | None = None) -> tuple[Finished, Log]:
        arguments = self.job.command(str(find_benchmark_app().path), *command.arguments(self.job.folder))
        finished = run_command(arguments, self.job.folder, trace.sample if trace else None)
        log = parse_log(finished.output) if finished.exit_code == 0 else None
        if log is None:
            outcome = describe_exit(finished.exit_code) if finished.exit_code else "printed no timings"
            said = failure_cause(finished.output)
            reason = f"benchmark_app {outcome}" + (f": {said}" if said else ".")
            raise ProgramFailed(reason, finished.output, cause_of_exit(finished.exit_code))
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
    last, *earlier = (ms for ms, group in zip(log.group_medians_ms, groups, strict=True) if group.is_timed)
    steps = [*earlier, last]
    return Samples(
        latencies_ms=steps,
        passes=len(steps),
        tokens_per_s=1000 * groups[0].forward.batch * len(steps) / sum(steps),
    )

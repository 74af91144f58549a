"""The command that times `step` in benchmark_app."""

import contextlib
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.engines.base import Job
from ovbench.engines.benchmark_app import extra_args
from ovbench.engines.benchmark_app.input_files import write_inputs
from ovbench.engines.benchmark_app.shapes import ShapeGroup, data_shape_entries, step_group
from ovbench.engines.benchmark_app.whole_run import WholeRun
from ovbench.engines.commands import Argument, Command, Figure, Joined, Program, Script
from ovbench.engines.looping import LEAST_STEPS
from ovbench.engines.openvino.setup import CONFIG_FILE, VariantSetup
from ovbench.engines.sessions import Call, Remote, Session
from ovbench.results.benchmark_app_log import failure_cause, parse_preparation
from ovbench.system.errors import OvbenchError
from ovbench.system.files import hash_json, relative_path
from ovbench.system.workers import started_worker

_LAUNCHER = "ovbench.engines.benchmark_app.launcher"
_MEDIAN = Figure("step", """awk '/Median:/ && !n++ { print $(NF-1) / ($NF == "us" ? 1000 : 1) }'""")


class BenchmarkAppSetup(VariantSetup):
    def __init__(self, job: Job[Variants], int8_form: str | None) -> None:
        super().__init__(job, int8_form)
        self._user_flags = [
            [flag[0], *(str(self._passable(Path(value))) for value in flag[1:])]
            if extra_args.takes_path(flag)
            else flag
            for flag in extra_args.split_flags(job.case.runtime.extra_args)
        ]
        self._runs_whole = job.runs_alone or bool(self.why_no_turns())

    def prepare(self) -> None:
        super().prepare()
        if self._runs_whole:  # A plain run cannot be asked for its graph, or told apart from its loading.
            with self._launched() as session:
                session.ready()
                session.run(Call.TOKEN, 1)
                self.learn_from(session)
                self._idle_mb = session.worker.idle_mb(reads_all=self.job.artifact.each_pass_reads_all)

    def script(self) -> Script:
        return Script(find_benchmark_app(), [self._command], [self._variant])

    def tokens_a_pass(self, call: Call) -> int:
        return self._forward.batch * self._forward.tokens  # --data-shape can give `step` several.

    def why_no_turns(self) -> str | None:
        whole = [
            flag[0] for flag in self._user_flags if extra_args.flag_name(flag) in extra_args.NEEDS_WHOLE_RUN
        ]
        return f"{whole[0]} needs benchmark_app to run from start to end" if whole else None

    def open(self) -> contextlib.AbstractContextManager[Session]:
        self._preload()
        if not self._runs_whole:
            return self._launched()
        words = self.job.command(str(find_benchmark_app().path), *self._command.arguments(self.job.folder))
        return contextlib.nullcontext(WholeRun(words, self.job.folder, self._idle_mb))

    def learn_from(self, session: Session) -> None:
        if session.worker:
            self._ask_for_kernels(session)
            super().learn_from(session)

    def take_report(self, report: dict[str, Any]) -> None:
        if report:  # A whole run has none until it has run.
            super().take_report(report)

    @contextlib.contextmanager
    def _launched(self) -> Iterator[Remote]:
        words = self.job.command(sys.executable, "-m", _LAUNCHER, *self._command.arguments(self.job.folder))
        with started_worker("benchmark_app", words, self.job.folder, failure_cause) as worker:
            yield Remote(worker, parse_preparation)

    def _plan(self) -> None:
        case = self._case
        assert case.batch and case.context
        self._use_graphs(self._graph_set.graph("stored"))
        self._require_memory(self._memory_beside(self.findings.weight_bytes or 0))
        group = step_group(self._graph, case.batch, case.context, case.runtime.data_shape)
        forward = self._forward = group.forward
        self.findings.correct(kv_dtype=self._graph.cache[0].element_type)
        comment = (
            f"Step: {forward.tokens} new after {forward.past} cached tokens, which are passed as inputs."
        )
        self._command = Command(
            comment, [*self._pass_flags(group), *self._duration(), *self._user_flags], [_MEDIAN]
        )

    def _duration(self) -> list[list[str]]:
        """benchmark_app goes on until both limits are met."""
        if any(extra_args.flag_name(flag) in extra_args.DURATION for flag in self._user_flags):
            return []
        return [*[["-t", str(self.job.seconds)]] * bool(self.job.seconds), ["-niter", str(LEAST_STEPS)]]

    def _pass_flags(self, group: ShapeGroup) -> list[Sequence[Argument]]:
        case, ir, library = self._case, self._graph, self._graph_set.library
        files = write_inputs(self.job.folder, ir.inputs, group, self._variant.vocabulary or 2)
        return [
            ["-m", self._passable(ir.xml)],
            ["-d", "CPU"],
            *([["-extensions", f"./{library.name}"]] if library else []),
            ["-data_shape", Joined("step_shapes", data_shape_entries(group))],
            ["-i", Joined("step_inputs", files)],
            ["-layout", "[...]"],  # Else a cache with few heads is taken for an image, and made u8.
            ["-hint", str(case.runtime.hint)],
            ["-infer_precision", str(case.inference_precision)],
            ["-load_config", CONFIG_FILE],
            *([["-api", "async"]] if (case.runtime.streams or 1) > 1 else []),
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


def find_benchmark_app() -> Program:
    """The one that belongs to this installation's OpenVINO, whether or not its folder is on PATH."""
    remedy = "Install OpenVINO with `pip install openvino`."
    found = shutil.which("benchmark_app", path=sysconfig.get_path("scripts")) or shutil.which("benchmark_app")
    if not found:
        raise OvbenchError(f"benchmark_app was not found. {remedy}")
    return Program("benchmark_app", "BENCHMARK_APP", Path(found), remedy)

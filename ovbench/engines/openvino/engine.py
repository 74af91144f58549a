"""Times a variant in ovbench's own generation loop."""

import sys
from contextlib import AbstractContextManager

from ovbench.engines.base import Job, Setup
from ovbench.engines.commands import Command, Script
from ovbench.engines.looping import PYTHON, Remote, Values, loop_command, remote_session
from ovbench.engines.openvino.family import OpenVinoFamily
from ovbench.engines.openvino.setup import CONFIG_FILE, VariantSetup
from ovbench.engines.shapes import step_group
from ovbench.errors import InputError
from ovbench.results.schema import Case, Phase
from ovbench.runtime.graph_set import suits
from ovbench.runtime.ir import IR


class OpenVino(OpenVinoFamily):
    name = "openvino"
    runs_hybrids = True

    def set_up(self, job: Job) -> Setup:
        return _LoopSetup(job, self.settings.int8_form)


class _LoopSetup(VariantSetup):
    _prefill_graph: IR | None = None  # Of a hybrid.

    def probe(self) -> None:
        short = self._case.model_copy(update={"context": 2, "new_tokens": self._case.new_tokens and 4})
        with self._start(self._command(short)) as session:
            self.learn_from(session)

    def open(self, phase: Phase | None = None) -> AbstractContextManager[Remote]:
        self._preload()
        rewinds = phase == "decode" and self._can_set_cache
        return self._start(self._command(self._case, rewinds=rewinds))

    def _start(self, command: Command) -> AbstractContextManager[Remote]:
        words = self.job.command(sys.executable, *command.arguments(self.job.folder))
        return remote_session("The OpenVINO loop", words, self.job.folder)

    def _plan(self) -> Script:
        case, variants = self._case, self.job.candidate.variants
        if case.hint != "latency" or (case.streams or 1) > 1:
            raise InputError("The loop runs one request. Use --batch, or --engine benchmark_app for streams.")
        self._graph = self._graph_set.graph("stored" if case.workload == "step" else "stateful")
        if case.workload == "step":
            assert case.batch and case.context
            step_group(self._graph, case.batch, case.context)
            self.findings.correct(kv_dtype=self._graph.cache[0].element_type)
        for prefiller in variants[:-1]:
            kernel = case.kernel if suits(prefiller, case.kernel) else "stock"
            self._prefill_graph = self._open_graphs(prefiller, kernel).graph("stateful")
            if set(self._prefill_graph.states) != set(self._graph.states):
                raise InputError("Its two variants have different caches. Build both from one model.")
            self._note(
                f"{prefiller.name} ran the prompt, "
                f"and handed its cache to {self._variant.name} within the first decoded token."
            )
        self._require_memory_for(*filter(None, (self._graph, self._prefill_graph)))
        return Script(PYTHON, [self._command(case)], variants)

    def _plugin_config(self) -> dict[str, str]:
        return super()._plugin_config() | {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": str(self._case.inference_precision),
        }

    def _command(self, case: Case, *, rewinds: bool = False) -> Command:
        library = self._graph_set.library
        values: Values = {
            "--model": self._graph.xml,
            "--prefill-model": self._prefill_graph.xml if self._prefill_graph else None,
            "--config": CONFIG_FILE,
            "--vocabulary": self._variant.vocabulary or 2,
            "--extension": self.job.folder / library.name if library else None,
            "--rewind": rewinds,
        }
        return loop_command("openvino", case, self.job.seconds, values)

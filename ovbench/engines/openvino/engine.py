"""Times a variant's own graphs in ovbench's loop, without GenAI."""

from contextlib import AbstractContextManager

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.graph_set import suits
from ovbench.artifacts.ir import IR
from ovbench.engines.base import Job, Setup
from ovbench.engines.benchmark_app.shapes import step_group
from ovbench.engines.commands import PYTHON, Command, Script, engine_command
from ovbench.engines.openvino.family import OpenVinoFamily
from ovbench.engines.openvino.setup import VariantSetup
from ovbench.engines.sessions import Remote, Session
from ovbench.results.schema import Kind
from ovbench.system.errors import Skipped


class OpenVino(OpenVinoFamily):
    name = "openvino"
    runs_hybrids = True

    def set_up(self, job: Job[Variants]) -> Setup[Variants]:
        setup = LoopSetup(job, self.settings.int8_form)
        if job.case.kind is Kind.GENERATION and not job.artifact.is_hybrid:
            setup.findings.note("This is the stateful graph. --engine genai times what an export runs.")
        return setup


class LoopSetup(VariantSetup):
    _prefill_graph: IR | None = None  # Of a hybrid.

    def open(self) -> AbstractContextManager[Remote]:
        self._preload()
        return self._start("The OpenVINO loop", self._command())

    def script(self) -> Script:
        return Script(PYTHON, [self._command()], self.job.artifact.parts)

    def learn_from(self, session: Session) -> None:
        self._ask_for_kernels(session)
        super().learn_from(session)

    def _plan(self) -> None:
        case = self._case
        self._require_one_stream()
        graph = self._graph_set.graph("stored" if case.kind is Kind.STEP else "stateful")
        if case.kind is Kind.STEP:
            assert case.batch and case.context
            step_group(graph, case.batch, case.context)
            self.findings.correct(kv_dtype=graph.cache[0].element_type)
        for prefiller in self.job.artifact.parts[:-1]:
            kernel = case.kernel if suits(prefiller, case.kernel) else "stock"
            self._prefill_graph = self._open_graphs(prefiller, kernel).graph("stateful")
            if set(self._prefill_graph.states) != set(graph.states):
                raise Skipped("Its two variants have different caches. Build both from one model.")
            self._note(
                f"{prefiller.name} ran the prompt, "
                f"and handed its cache to {self._variant.name} within the first decoded token."
            )
        self._use_graphs(graph, *filter(None, [self._prefill_graph]))
        self._require_memory(self._memory_beside(self.findings.weight_bytes or 0))

    def _command(self) -> Command:
        hybrid = {"--prefill-model": self._prefill_graph.xml if self._prefill_graph else None}
        return engine_command("openvino", self._case, self.job.seconds, {**self._model_flags(), **hybrid})

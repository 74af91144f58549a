"""Times a case in ovbench's own generation loop."""

import tempfile
from pathlib import Path

from ovbench.bench.engines.loop_process import PYTHON, as_round, loop_command, run_loop
from ovbench.bench.engines.variant_runner import CONFIG_FILE, VariantRunner
from ovbench.bench.scripts import Command, write_script
from ovbench.bench.shapes import step_group
from ovbench.errors import InputError
from ovbench.options import RunOptions
from ovbench.results.schema import Case, Round
from ovbench.results.store import Record
from ovbench.runtime.ir import IR
from ovbench.runtime.runnable import kernels_for
from ovbench.runtime.variant import Variant

_NAME = "The OpenVINO loop"


class OpenVinoRunner(VariantRunner):
    def __init__(
        self, record: Record, variant: Variant, options: RunOptions, prefiller: Variant | None = None
    ) -> None:
        """With `prefiller`, a hybrid: that variant runs the prompt, and `variant` decodes."""
        super().__init__(record, variant, options)
        self._prefiller = prefiller
        self._prefill_graph: IR | None = None

    def _measure(self) -> Round:
        report = run_loop(self._command(self._case, self._options.seconds), self.record, _NAME)
        self._record_compiled(report["properties"])
        return as_round(report)

    def _plan(self) -> None:
        case = self._case
        if case.hint != "latency" or (case.streams or 1) > 1:
            raise InputError("The loop runs one request. Use --batch, or --engine benchmark_app for streams.")
        self._graph = self._runnable.graph("stored" if case.workload == "step" else "stateful")
        if case.workload == "step":
            assert case.batch and case.context
            step_group(self._graph, case.batch, case.context)
            self.record.correct(kv_dtype=self._graph.cache[0].element_type)
        if self._prefiller:
            kernel = case.kernel if case.kernel in kernels_for(self._prefiller, None) else "stock"
            self._prefill_graph = self._open(self._prefiller, kernel).graph("stateful")
            if set(self._prefill_graph.states) != set(self._graph.states):
                raise InputError("Its two variants have different caches. Build both from one model.")
            self.record.note(
                f"{self._prefiller.name} ran the prompt, and handed its cache to {self._variant.name} "
                "within the "
                "first decoded token."
            )
        self._require_memory_for(*filter(None, (self._graph, self._prefill_graph)))

    def _write_script_and_probe(self) -> None:
        variants = [*filter(None, (self._prefiller, self._variant))]
        command = self._command(self._case, self._options.seconds)
        write_script(self.record, PYTHON, [command], self._folder, variants)
        short = self._case.model_copy(update={"context": 2, "new_tokens": self._case.new_tokens and 4})
        with tempfile.TemporaryDirectory(prefix="ovbench-") as scratch:
            graph = Path(scratch, "executed.xml")
            report = run_loop(self._command(short, 0, str(graph)), self.record, _NAME)
            self._record_kernels(graph, self._graph, report["properties"])

    def _plugin_config(self) -> dict[str, str]:
        return super()._plugin_config() | {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": str(self._case.inference_precision),
        }

    def _command(self, case: Case, seconds: int, dump_graph: str | None = None) -> Command:
        library = self._runnable.library
        return loop_command(
            "openvino_loop",
            case,
            seconds,
            {
                "--model": self._graph.xml,
                "--prefill-model": self._prefill_graph.xml if self._prefill_graph else None,
                "--config": CONFIG_FILE,
                "--vocabulary": self._variant.vocabulary or 2,
                "--extension": self._folder / library.name if library else None,
                "--dump-graph": dump_graph,
            },
        )

"""OpenVINO GenAI as an engine. It runs a variant as its export does."""

from collections.abc import Iterator
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.engines.base import Job, Setup
from ovbench.engines.genai.setup import GenerationSetup, Probes, ServingSetup
from ovbench.engines.openvino.engine import LoopSetup
from ovbench.engines.openvino.family import OpenVinoFamily, OpenVinoSettings
from ovbench.engines.openvino.setup import open_graphs
from ovbench.results.schema import Case, Kind
from ovbench.system.errors import Skipped


class GenAi(OpenVinoFamily):
    name = "genai"
    kinds = (Kind.GENERATION, Kind.LOAD)

    def __init__(self, settings: OpenVinoSettings) -> None:
        super().__init__(settings)
        self._probes: Probes = {}

    def variations(self, asked: Case, artifact: Variants) -> Iterator[dict[str, Any]]:
        one_stream = {"streams": None, "hint": self.settings.hint or "latency"}
        for keys in super().variations(asked, artifact):
            yield keys | one_stream if asked.kind is Kind.LOAD else keys

    def set_up(self, job: Job[Variants]) -> Setup[Variants]:
        form, is_load = self.settings.int8_form, job.case.kind is Kind.LOAD
        if open_graphs(job, job.artifact.parts[-1], job.case.kernel, form).is_paged:
            return (ServingSetup if is_load else GenerationSetup)(job, form, self._probes)
        if is_load:
            raise Skipped("Continuous batching cannot run this model as it is. Use --workload generate.")
        setup = LoopSetup(job, form)
        setup.findings.note(
            "Paged attention cannot run this model as it is, so its export runs the stateful graph. "
            "ovbench's own loop timed that graph.",
            "method",
        )
        return setup

"""OpenVINO GenAI as an engine. It runs a variant as its export does."""

from collections.abc import Iterator
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.drafts import draft_name
from ovbench.artifacts.server.drafts import AUTO, LOOKUP
from ovbench.engines.base import Job, Setup
from ovbench.engines.genai.drafted import DraftedSetup
from ovbench.engines.genai.drafting import DraftSettings
from ovbench.engines.genai.setup import GenerationSetup, Probes, ServingSetup
from ovbench.engines.openvino.engine import LoopSetup
from ovbench.engines.openvino.family import OpenVinoFamily, OpenVinoSettings
from ovbench.engines.openvino.setup import open_graphs
from ovbench.results.schema import Case, Kind
from ovbench.system.errors import InputError, Skipped


class GenAiSettings(OpenVinoSettings, DraftSettings):
    pass


class GenAi(OpenVinoFamily):
    name = "genai"
    settings_type = GenAiSettings
    settings: GenAiSettings
    takes_prompts = True
    kinds = (Kind.GENERATION, Kind.LOAD)

    def __init__(self, settings: GenAiSettings) -> None:
        super().__init__(settings)
        self._probes: Probes = {}

    def variations(self, asked: Case, artifact: Variants) -> Iterator[dict[str, Any]]:
        one_stream = {"streams": None, "hint": self.settings.hint or "latency"}
        named = self.settings.draft
        drafts = (
            [AUTO] if AUTO in named else [LOOKUP] * (LOOKUP in named) + list(map(draft_name, artifact.drafts))
        )
        for keys in super().variations(asked, artifact):
            yield (keys := keys | one_stream if asked.kind is Kind.LOAD else keys)
            for draft in drafts if asked.workload else ():
                yield keys | {"draft": draft, "draft_tokens": self.settings.draft_tokens}

    def require_settings(self) -> None:
        if self.settings.draft_tokens and not self.settings.is_drafting:
            raise InputError("--draft-tokens is for a draft. Add --draft, such as lookup.")

    def set_up(self, job: Job[Variants]) -> Setup[Variants]:
        form, is_load = self.settings.int8_form, bool(job.demand)
        if open_graphs(job, job.artifact.parts[-1], job.case.kernel, form).is_paged:
            kind = DraftedSetup if job.case.runtime.draft else ServingSetup if is_load else GenerationSetup
            return kind(job, form, self._probes)
        if is_load:
            raise Skipped(
                "Continuous batching cannot run this model. Use --workload generate without --prompts."
            )
        setup = LoopSetup(job, form)
        setup.findings.note(
            "Paged attention cannot run this model as it is, so its export runs the stateful graph. "
            "ovbench's own loop timed that graph.",
            "method",
        )
        return setup

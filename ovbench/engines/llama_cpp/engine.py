"""llama.cpp as an engine: its settings, and the cases that they make."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from ovbench.artifacts.artifact import Gguf
from ovbench.artifacts.llama.gguf_file import GgufFile
from ovbench.artifacts.llama.library import missing_extra
from ovbench.engines.base import CacheSettings, Engine, Job, Scored, Setup
from ovbench.engines.llama_cpp.context import MOST_SEQUENCES
from ovbench.engines.llama_cpp.scored import LlamaModel
from ovbench.engines.llama_cpp.setup import Comparisons, LlamaServingSetup, LlamaSetup, notes_on
from ovbench.results.schema import LLAMA_CPP, Case, Findings, Kind
from ovbench.system.errors import Skipped
from ovbench.system.settings import Flag, Keyword, Several

CACHE_TYPES = {"u8": "q8_0", "u4": "q4_0"}
_ATTENTIONS = {"on": "flash", "off": "plain"}


class LlamaCppSettings(CacheSettings):
    flash_attention: Annotated[
        Several[Keyword[Literal["on", "off"]]] | None,
        Flag("on|off,...", "For llama.cpp.  [default: the faster]"),
    ] = None


class LlamaCpp(Engine[Gguf]):
    name = LLAMA_CPP
    settings_type = LlamaCppSettings
    settings: LlamaCppSettings
    runs = Gguf
    kinds = tuple(Kind)
    takes_prompts = True

    def __init__(self, settings: LlamaCppSettings) -> None:
        super().__init__(settings)
        self._comparisons: Comparisons = {}

    def variations(self, asked: Case, artifact: Gguf) -> Iterator[dict[str, Any]]:
        """It passes f32 between its layers, whatever their type."""
        settings = self.settings
        if not asked.workload:
            for cache in settings.kv_dtype or [""]:
                yield {"inference_precision": "f32", "kv_dtype": CACHE_TYPES.get(cache, cache) or None}
            return
        for cache, flash in itertools.product(settings.kv_dtype or ["f16"], settings.flash_attention or [""]):
            yield {
                "inference_precision": "f32",
                "kv_dtype": CACHE_TYPES.get(cache, cache),
                "attention": _ATTENTIONS.get(flash),
                "hint": "latency",
            }

    def refusal(self, case: Case, artifact: Gguf) -> str | None:
        if (case.batch or 1) > MOST_SEQUENCES:
            return f"llama.cpp runs at most {MOST_SEQUENCES} sequences at once. Use a smaller --batch."
        if case.runtime.attention == "plain" and case.kv_dtype in CACHE_TYPES.values():
            return "llama.cpp needs flash attention for a quantized cache. Leave out --flash-attention."
        return None

    def machine_refusal(self, case: Case) -> str | None:
        return missing_extra()

    def set_up(self, job: Job[Gguf]) -> Setup[Gguf]:
        setup = LlamaServingSetup if job.demand else LlamaSetup
        return setup(job, _file_of(job), self._comparisons)

    def scored(self, job: Job[Gguf]) -> tuple[Scored, Findings]:
        file = _file_of(job)
        model = LlamaModel(job.case, file.path, file.tokenizer, job.artifact.config)
        return model, Findings(case=job.case, notes=notes_on(file))


def _file_of(job: Job[Gguf]) -> GgufFile:
    if not job.artifact.file:
        raise Skipped(str(missing_extra()))
    job.artifact.file.require_sound()
    return job.artifact.file

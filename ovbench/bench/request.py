"""What `run`, `eval`, `sweep` and `recommend` ask for: their keywords, checked and sorted into groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovbench.bench.settings import Measures, Schedule, Workloads
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.types import USUAL_TYPES
from ovbench.engines.base import Engine, Weights, Workspace
from ovbench.engines.genai.engine import GenAi
from ovbench.engines.registry import ENGINES
from ovbench.errors import InputError, require_keywords
from ovbench.evaluation.scoring import Evaluation
from ovbench.evaluation.settings import ChatUse, TaskScoring, TextScoring
from ovbench.results.schema import LLAMA_CPP, SERVE
from ovbench.settings import Setting, declared


def all_settings() -> dict[str, Setting]:
    groups = (engine.settings_type for engine in ENGINES.values())
    return declared(Measures, Workloads, *groups, Schedule, TextScoring, TaskScoring, Building)


@dataclass(frozen=True)
class Request:
    times: bool  # Otherwise it only scores.
    measures: Measures
    engines: list[Engine]  # For variants and sources.
    gguf_engine: Engine  # It runs every GGUF file, named by --engine or not.
    workloads: Workloads
    schedule: Schedule
    text: TextScoring
    tasks: TaskScoring
    building: Building

    @classmethod
    def of(cls, keywords: Mapping[str, Any], *, times: bool) -> "Request":
        known = [name for name, setting in all_settings().items() if times or setting.flag.scores]
        require_keywords(keywords, [*known, *Building.model_fields])
        measures = Measures.take(keywords)
        every = {name: engine(engine.settings_type.take(keywords)) for name, engine in ENGINES.items()}
        named, building = (
            measures.engine or ["benchmark_app" if times else "openvino"],
            Building.take(keywords),
        )
        if LLAMA_CPP in named and not building.gguf:
            building = building.model_copy(update={"gguf": USUAL_TYPES})
        engines = [every[name] for name in named if name != LLAMA_CPP]
        offered = [workload for engine in engines for workload in engine.workloads]
        workloads = Workloads.take({**keywords, "workload": keywords.get("workload") or offered})
        if (
            SERVE in workloads.workload
            and SERVE not in offered
            and any(one.runs == "variants" for one in engines)
        ):
            engines.append(every[GenAi.name])
        timing = (workloads, Schedule.take(keywords))
        scoring = (TextScoring.take(keywords), TaskScoring.take(keywords))
        return cls(times, measures, engines, every[LLAMA_CPP], *timing, *scoring, building)

    def engines_for(self, weights: Weights) -> list[Engine]:
        return [engine for engine in (*self.engines, self.gguf_engine) if engine.runs == weights]

    @property
    def scores_text(self) -> bool:
        """For `eval`, tasks replace perplexity, unless that is asked for too."""
        is_asked = self.measures.eval if self.times else self.text.is_described or not self.tasks.tasks
        return is_asked or self.text.max_perplexity_increase is not None

    @property
    def workspace(self) -> Workspace:
        building, measures = self.building, self.measures
        graphs = measures.results / "graphs"
        return Workspace(building.out, graphs, building.trust_remote_code, measures.time_limit)

    def start_evaluation(self, *, with_text: bool = True) -> Evaluation:
        text = self.text if self.scores_text and with_text else None
        chats = ChatUse(self.building.chat, self.building.calibration)
        return Evaluation(text, chats, self.tasks, self.workspace, with_samples=not self.times)


def require_use(keywords: Mapping[str, Any], request: Request) -> None:
    """Refuses a setting that would have no effect, where that would mislead."""
    used = {name for engine in request.engines for name in engine.settings_type.model_fields}
    for engine in ENGINES.values():
        for name in engine.settings_type.take(keywords).model_dump(exclude_defaults=True).keys() - used:
            if (shown := all_settings()[name].flag.needs_engine) and (request.times or name == "device"):
                needed = engine.asked_by or f"--engine {engine.name}"
                raise InputError(f"{shown} is for {needed}. Add that, or leave it out.")
    if request.building.recipe and not request.engines:
        raise InputError("llama.cpp runs no --recipe. Give --gguf without --engine, and both are measured.")
    if request.text.is_described and not request.scores_text:
        raise InputError("--data, --window and --windows describe the scoring. Add --eval.")
    if keywords.get("prompts") and keywords.get("context") and request.workloads.workload == (SERVE,):
        raise InputError("--prompts gives the prompts their lengths. Leave out --context.")
    if keywords.get("batch") and request.workloads.workload == (SERVE,):
        raise InputError("--workload serve makes its own batches. Use --users instead of --batch.")
    for chosen in request.engines if request.times else ():
        chosen.require_workloads(request.workloads.workload)

"""What `run`, `eval`, `sweep` and `recommend` ask for: their keywords, checked and sorted into groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.artifacts.artifact import Artifact, Checkpoint, Variants
from ovbench.bench.scoring.scoring import Evaluation
from ovbench.bench.scoring.settings import ChatUse, TaskScoring, TextScoring
from ovbench.bench.settings import Measures
from ovbench.bench.timing.schedule import Schedule
from ovbench.bench.workloads.base import Workload
from ovbench.bench.workloads.registry import WORKLOADS
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.types import USUAL_TYPES
from ovbench.engines.base import Engine, Workspace
from ovbench.engines.genai.drafting import DraftSettings
from ovbench.engines.registry import ENGINES
from ovbench.results.schema import LLAMA_CPP
from ovbench.system.errors import InputError, require_keywords
from ovbench.system.settings import Setting, declared, flag_name
from ovbench.text.builtin import BUILTIN, BUILTIN_CHATS

_Pair = tuple[Engine[Any], Workload]


def all_settings() -> dict[str, Setting]:
    owners: list[type[Workload | Engine[Any]]] = [*WORKLOADS.values(), *ENGINES.values()]
    return declared(
        Measures, *(owner.settings_type for owner in owners), Schedule, TextScoring, TaskScoring, Building
    )


@dataclass(frozen=True)
class Request:
    times: bool  # Otherwise it only scores.
    measures: Measures
    engines: list[Engine[Any]]  # llama.cpp is the last. It runs every GGUF file, named by --engine or not.
    pairs: list[_Pair]  # What is timed on which engine.
    schedule: Schedule
    text: TextScoring
    tasks: TaskScoring
    building: Building

    @classmethod
    def of(cls, keywords: Mapping[str, Any], *, times: bool, brought: Sequence[str] = ()) -> "Request":
        """`brought` names the engines that have targets of their own."""
        if keywords.get("answers") and not keywords.get("data"):
            keywords = {**keywords, "data": BUILTIN}  # WikiText asks nothing.
        if keywords.get("target_users") and not keywords.get("workload"):
            keywords = {**keywords, "workload": "serve"}
        if times and DraftSettings.take(keywords).is_drafting:  # Random tokens say nothing of a draft.
            usual = {"workload": "generate", "prompts": BUILTIN_CHATS}
            keywords = {**keywords, **{name: keywords.get(name) or value for name, value in usual.items()}}
        known = [name for name, setting in all_settings().items() if times or setting.flag.scores]
        require_keywords(keywords, [*known, *Building.model_fields])
        measures, building = Measures.take(keywords), Building.take(keywords)
        if LLAMA_CPP in (measures.engine or ()) and not building.gguf:
            building = building.model_copy(update={"gguf": USUAL_TYPES})
        every = {name: engine(engine.settings_type.take(keywords)) for name, engine in ENGINES.items()}
        workloads = {
            name: workload(workload.settings_type.take(keywords)) for name, workload in WORKLOADS.items()
        }
        pairs = list(_pairs(measures, every, workloads)) if times else []
        timed = dict.fromkeys(workload for _, workload in pairs)
        pairs += [(every[name], workload) for name in brought for workload in timed]
        names = [*(measures.engine or ([] if times else ["openvino"])), *(engine.name for engine, _ in pairs)]
        engines = [every[name] for name in sorted(dict.fromkeys([*names, LLAMA_CPP]), key=LLAMA_CPP.__eq__)]
        pairs.sort(key=lambda pair: engines.index(pair[0]))
        scoring = (TextScoring.take(keywords), TaskScoring.take(keywords))
        return cls(times, measures, engines, pairs, Schedule.take(keywords), *scoring, building)

    @property
    def workloads(self) -> dict[str, Workload]:
        return {workload.name: workload for _, workload in self.pairs}

    @property
    def draft_models(self) -> list[str]:
        settings = (engine.settings for engine in self.engines)
        return [name for own in settings if isinstance(own, DraftSettings) for name in own.draft_models]

    def runs(self, kind: type[Artifact]) -> bool:
        return any(engine.runs is kind for engine in self.engines)

    @property
    def scores_text(self) -> bool:
        """For `eval`, tasks replace perplexity, unless that is asked for too."""
        is_asked = self.measures.eval if self.times else self.text.is_described or not self.tasks.tasks
        return is_asked or self.text.has_budget or bool(self.text.answers)

    @property
    def workspace(self) -> Workspace:
        building, measures = self.building, self.measures
        graphs = measures.results / "graphs"
        return Workspace(building.out, graphs, building.trust_remote_code, measures.time_limit)

    def start_evaluation(self) -> Evaluation:
        chats = ChatUse(self.building.chat, self.building.calibration) if self.scores_text else None
        return Evaluation(self.text, chats, self.tasks, self.workspace, with_samples=not self.times)


def _pairs(
    measures: Measures, every: Mapping[str, Engine[Any]], workloads: Mapping[str, Workload]
) -> Iterator[_Pair]:
    """An engine that is named for a workload that it lacks gets a row that says so, unless another has it."""
    named = [every[name] for name in measures.engine or () if name != LLAMA_CPP]
    usual = [
        name
        for name, workload in workloads.items()
        if workload.is_usual and (_offering(named, workload) or not named)
    ]
    for workload in (workloads[name] for name in measures.workload or usual):
        able = _offering(named, workload)
        lacking = [engine for engine in named if engine.runs not in [other.runs for other in able]]
        refusing = [engine for engine in named if measures.workload and workload.kind in engine.withdrawn]
        if not measures.engine or (not refusing and any(engine.runs is Variants for engine in lacking)):
            able += [every[workload.engine]] * bool(measures.workload or not measures.engine)
        refusing += [engine for engine in lacking if engine.runs is Checkpoint]
        yield from ((engine, workload) for engine in (*able, *refusing, every[LLAMA_CPP]))


def _offering(engines: Sequence[Engine[Any]], workload: Workload) -> list[Engine[Any]]:
    return [engine for engine in engines if workload.kind in engine.kinds]


def require_use(keywords: Mapping[str, Any], request: Request) -> None:
    """Refuses a setting that would have no effect, where that would mislead."""
    for engine, workload in request.pairs:
        if workload.kind in engine.withdrawn:
            raise InputError(engine.withdrawn[workload.kind])
    in_use: list[Engine[Any] | Workload] = [*request.engines, *request.workloads.values()]
    used = {name for owner in in_use for name in owner.settings_type.model_fields}
    owners = [
        (engine.settings_type, engine.asked_by or f"--engine {name}") for name, engine in ENGINES.items()
    ]
    owners += [(workload.settings_type, f"--workload {name}") for name, workload in WORKLOADS.items()]
    for settings, needed in owners:
        for name in settings.take(keywords).model_dump(exclude_defaults=True).keys() - used:
            if (shown := all_settings()[name].flag.needs_owner) and (request.times or name == "device"):
                raise InputError(f"{shown} is for {needed}. Add that, or leave it out.")
    if request.building.recipe and not (request.runs(Variants) or request.runs(Checkpoint)):
        raise InputError("llama.cpp runs no --recipe. Give --gguf without --engine, and both are measured.")
    if request.text.is_described and not request.scores_text:
        raise InputError("--data, --window and --windows describe the scoring. Add --eval.")
    if request.tasks.max_task_drop is not None and not request.tasks.tasks:
        raise InputError("--max-task-drop is a limit for tasks. Add --tasks, such as retrieval.")
    for name in ("max_kl", "answers"):
        if getattr(request.text, name) is not None and not request.text.reference:
            raise InputError(f"{flag_name(name)} needs the source. Leave out --no-reference.")
    for engine, workload in request.pairs:
        engine.require_settings()
        workload.require_settings(is_only=len(request.workloads) == 1)

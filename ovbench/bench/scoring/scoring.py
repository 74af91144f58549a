"""The steps that score a case: on the text, on the tasks, and by its answers."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ovbench.artifacts.artifact import Artifact, Checkpoint
from ovbench.bench.planned import Planned
from ovbench.bench.scoring.answers import answers_of, compared, prompts_of
from ovbench.bench.scoring.on_text import TextScorer
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.settings import ChatUse, TaskScoring, TextScoring
from ovbench.bench.scoring.sources import Sources
from ovbench.bench.scoring.task_items import flips_between
from ovbench.bench.scoring.tasks import check_tasks, run_tasks
from ovbench.bench.scoring.windows import WindowCutter, Windows
from ovbench.bench.targets.target import Target
from ovbench.engines.base import Job, Scored, Workspace
from ovbench.models.source import Source
from ovbench.results.fields import known
from ovbench.results.schema import Case, Result, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.system.child import call_in_child
from ovbench.system.console import status
from ovbench.system.environment import environment_hash
from ovbench.system.errors import InputError, OvbenchError, Skipped
from ovbench.system.files import hash_json
from ovbench.system.processes import TimeLimit

Measure = Literal["quality", "tasks", "answers"]


@dataclass(frozen=True)
class Score:
    evaluation: "Evaluation"
    planned: Planned
    subject: Subject
    key: str
    measure: Measure
    windows: Windows | None
    failure: OvbenchError | None  # Of a GGUF file's own tokenizer.

    @property
    def keys(self) -> list[str]:
        """Of the stored scores that will do. The second is that of one that stopped early, for any limit."""
        if self.measure != "quality":  # No result holds what was said, so a file of answers needs a new run.
            return [] if self.evaluation.text.answers else [self.key]
        return [self.key, *[hash_json([self.key, "in stages"])[:24]] * self.evaluation.scorer.in_stages]

    @property
    def case(self) -> Case:
        return self.planned.case

    def new_record(self, folder: RunFolder) -> Record:
        case = self.case
        detail = {"torch": case.device, "openvino": case.kernel}.get(case.engine, case.engine)
        name = (self.measure, case.variant, detail, *filter(None, [case.kv_dtype]))
        return folder.new_record(case, self.subject.model_copy(), name, self.key)

    def apply_limits(self, stored: Result) -> bool:
        """Gives a stored score this command's limits. Returns whether it had others."""
        earlier, text = stored.model_copy(deep=True), self.evaluation.text
        if quality := stored.quality:
            is_own = bool(quality.reference_losses) and not quality.reference_model
            stored.quality = quality.model_copy(update=text.limits(from_own_source=is_own))
        for score in stored.tasks:
            score.allowed_drop = self.evaluation.tasks.max_task_drop
        return stored != earlier

    def run(self, record: Record) -> None:
        try:
            self.evaluation.fill(self, record)
        except OvbenchError as error:
            record.end(error if isinstance(error, Skipped) else error.after("Scoring failed."))
        else:
            record.end()


class Evaluation:
    """Finds every problem with the text and the tasks before any long work."""

    def __init__(
        self,
        text: TextScoring,
        chats: ChatUse | None,  # Without it, the text is not scored.
        tasks: TaskScoring,
        workspace: Workspace,
        *,
        with_samples: bool,
    ) -> None:
        self.text, self.tasks, self._workspace = text, tasks, workspace
        self._trusted, self._sources = workspace.trust_remote_code, Sources(workspace)
        self.cutter = WindowCutter(text, chats, self._trusted) if chats else None
        self.scorer = TextScorer(text, self._sources, self._trusted, with_samples)
        self._tasks_hash = call_in_child(check_tasks, tasks) if tasks.tasks else None

    def check_text(self, source: Source) -> Windows | None:
        """Before its variants are built."""
        return self.cutter.of_source(source) if self.cutter else None

    def must_run(self, target: Target) -> bool:
        """Whether the outputs of its source are needed, and not yet stored."""
        reference = self._reference_of(target)
        return bool(reference and reference.missing(self.scorer.stages(reference.windows)[0]))

    def run_source(self, target: Target) -> None:
        """Ahead of the scores. If that fails, they will say so."""
        if reference := self._reference_of(target):
            with contextlib.suppress(OvbenchError):
                self._sources.store_logits(reference, self.scorer.stages(reference.windows)[0])

    def hold_against_first(self, sources: Sequence[Source]) -> None:
        """Every variant of these models is then scored on the same text, against the first source."""
        known(self.cutter).align(sources)
        self._sources.first = sources[0]

    def scores_of(self, planned: Planned, measures: Collection[Measure] | None = None) -> list[Score]:
        artifact, engine, windows, failure = planned.artifact, planned.engine, None, None
        if artifact.problem:
            raise InputError(artifact.problem)
        try:
            windows = self._windows_for(artifact)
        except OvbenchError as error:
            if isinstance(error, InputError) or not artifact.fails_alone:
                raise
            failure = error
        case, other = engine.settled(planned.case), self._sources.other_than_own(artifact)
        subject = engine.subject(case, artifact)
        against = [other.content_hash, known(self.check_text(other)).digest] if other else self.text.reference
        shared = [case.model_dump(), subject.model_dump(), engine.scoring_settings(), against]
        shared.append(environment_hash(case.device))
        inputs: dict[Measure, object] = {"quality": windows and windows.identity()} if self.cutter else {}
        inputs |= {"tasks": self._tasks_hash} if self._tasks_hash else {}
        inputs |= {"answers": None} if self.text.answers else {}
        return [
            Score(
                self,
                replace(planned, case=case),
                subject,
                hash_json([shared, *given])[:24],
                given[0],
                windows,
                failure,
            )
            for given in inputs.items()
            if measures is None or given[0] in measures
        ]

    def fill(self, score: Score, record: Record) -> None:
        planned = score.planned
        with TimeLimit(self._workspace.time_limit).running():
            model, findings = planned.engine.scored(
                Job(score.case, planned.artifact, self._workspace, record.inputs_folder)
            )
            record.take(findings)
            if score.failure:
                raise score.failure
            steps = {"quality": self._score_text, "tasks": self._run_tasks, "answers": self._answer}
            steps[score.measure](score, model, record)
            planned.artifact.require_unchanged()

    def _reference_of(self, target: Target) -> Reference | None:
        if self.cutter and self.text.reference:
            with contextlib.suppress(OvbenchError):  # A variant is scored also when its source is gone.
                return Reference(
                    source := self._sources.first or target.source(), self.cutter.of_source(source)
                )
        return None

    def _windows_for(self, artifact: Artifact) -> Windows | None:
        if not (self.cutter and (tokenizer := artifact.tokenizer)):
            return None
        folders = {self._workspace.models / artifact.model, *artifact.model_folders}
        config, name = artifact.config | {"vocab_size": artifact.vocabulary}, artifact.name or artifact.model
        return self.cutter.windows_for(tokenizer, config, name, folders)

    def _reference_for(self, score: Score) -> Reference:
        """The source reads the text with its own tokenizer and template, so that a variant's faults show."""
        source, windows = self._sources.of(score.planned.artifact), known(score.windows)
        return Reference(
            source, known(self.cutter).of_source(source, None if self._sources.first else windows)
        )

    def _score_text(self, score: Score, model: Scored, record: Record) -> None:
        reference = None
        try:
            if self.text.reference:
                found = self._reference_for(score)
                self._sources.store_logits(found, self.scorer.stages(found.windows)[0])
                reference = found
        except OvbenchError as error:
            _note_no_source(score, record, error)
        self.scorer.score(model, score.planned.artifact, known(score.windows), reference, record)
        if known(record.result.quality).planned_windows:
            record.result.key = score.keys[-1]

    def _run_tasks(self, score: Score, model: Scored, record: Record) -> None:
        status(f"Running {', '.join(self.tasks.tasks)} on {score.case.short_name} ...")
        ours = theirs = call_in_child(run_tasks, model, self.tasks, self._trusted)
        record.result.tasks, record.result.executed.properties["lm_eval"] = ours.scores, ours.everything
        score.apply_limits(record.result)
        artifact = score.planned.artifact
        try:
            if not self.text.reference:
                return
            if not (isinstance(artifact, Checkpoint) and score.case.inference_precision == "f32"):
                given = (self._sources.of(artifact), self.tasks, known(self._tasks_hash))
                theirs = self._sources.tasks(*given, with_items=bool(self.text.answers))
        except OvbenchError as error:
            _note_no_source(score, record, error)
            return
        places = {(other.task, other.metric, other.settings): at for at, other in enumerate(theirs.scores)}
        for task_score, items in zip(ours.scores, ours.items, strict=True):
            if (at := places.get((task_score.task, task_score.metric, task_score.settings))) is not None:
                task_score.reference = theirs.scores[at].model_copy()
                record.exchanges += flips_between(task_score, theirs.items[at], items) if theirs.items else ()

    def _answer(self, score: Score, model: Scored, record: Record) -> None:
        try:
            source = self._sources.of(score.planned.artifact)
            asked = prompts_of(known(score.windows))
            theirs = self._sources.answers(source, asked)
        except OvbenchError as error:
            raise Skipped(f"Its source gave no answers to compare with. {error}") from None
        ours = call_in_child(answers_of, model, asked, theirs, self._trusted)
        record.result.answers, record.exchanges = compared(asked, theirs, ours)


def _note_no_source(score: Score, record: Record, error: OvbenchError) -> None:
    record.note(f"It was not compared with its source. {error}")
    if score.planned.artifact.source_hash:  # That may come back.
        record.result.key = None

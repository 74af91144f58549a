"""Scores variants and the PyTorch reference, each in a child process."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovbench.artifacts.artifact import Artifact, Checkpoint
from ovbench.artifacts.llama.gguf_file import gguf_folders, read_record
from ovbench.artifacts.manifest import TextRecord, read_manifest
from ovbench.artifacts.variant import variant_folders
from ovbench.bench.planned import Planned
from ovbench.bench.scoring.perplexity import losses_of, score_windows
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.settings import ChatUse, TaskScoring, TextScoring
from ovbench.bench.scoring.stages import LEAST_WINDOWS, LEAST_WINDOWS_OF_FLOATS, Means, is_settled, stages_of
from ovbench.bench.scoring.tasks import check_tasks, run_tasks
from ovbench.bench.scoring.windows import WindowCutter, Windows
from ovbench.bench.targets.target import Target, source_of
from ovbench.engines.base import Job, Scored, Workspace
from ovbench.models.source import Source
from ovbench.results.fields import known
from ovbench.results.schema import Case, Quality, Result, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.system.child import call_in_child
from ovbench.system.console import say, warn
from ovbench.system.environment import environment_hash
from ovbench.system.errors import InputError, OvbenchError, Skipped
from ovbench.system.files import hash_json
from ovbench.system.processes import TimeLimit
from ovbench.text import overlap

_LARGEST_LOSS = 700.0  # Beyond this, the exponential is no float.


@dataclass(frozen=True)
class Score:
    """The step that scores one case, on the text or on the tasks."""

    evaluation: "Evaluation"
    planned: Planned
    subject: Subject
    key: str
    on_text: bool
    windows: Windows | None
    failure: OvbenchError | None  # Of a GGUF file's own tokenizer.

    @property
    def keys(self) -> list[str]:
        """Of the stored scores that will do. The second is that of one that stopped early, for any limit."""
        return [
            self.key,
            *[hash_json([self.key, "in stages"])[:24]] * (self.on_text and self.evaluation.in_stages),
        ]

    @property
    def case(self) -> Case:
        return self.planned.case

    def new_record(self, folder: RunFolder) -> Record:
        case = self.case
        detail = (
            case.device
            if case.engine == "torch"
            else case.kernel
            if case.engine == "openvino"
            else case.engine
        )
        name = ("quality" if self.on_text else "tasks", case.variant, detail, *filter(None, [case.kv_dtype]))
        return folder.new_record(case, self.subject.model_copy(), name, self.key)

    def apply_limit(self, stored: Result) -> bool:
        """Gives a stored score this command's limit. Returns whether it had another."""
        if not (stored.quality and (text := self.evaluation.text)):
            return False
        earlier, stored.quality.allowed_increase = (
            stored.quality.allowed_increase,
            text.max_perplexity_increase,
        )
        return earlier != text.max_perplexity_increase

    def run(self, record: Record) -> None:
        try:
            self.evaluation.fill(self, record)
        except OvbenchError as error:
            record.end(error if isinstance(error, Skipped) else error.after("Scoring failed."))
        else:
            record.end()


class Evaluation:
    """Finds every problem with the text and the tasks before any long work."""

    in_stages = False  # Whether a score stops once it is clearly within or past the limit.

    def __init__(
        self,
        text: TextScoring | None,
        chats: ChatUse,
        tasks: TaskScoring,
        workspace: Workspace,
        *,
        with_samples: bool,
    ) -> None:
        self.text, self._tasks, self._workspace, self._with_samples = text, tasks, workspace, with_samples
        self._trusted = workspace.trust_remote_code
        self._cutter = WindowCutter(text, chats, self._trusted) if text else None
        self._failures: dict[tuple[str, str], str] = {}  # Of sources that did not run on some windows.
        self._first: Reference | None = None  # Where several models are held against one.
        # Chats that any of these was calibrated on are scored for none.
        self.model_folders: set[Path] = set()
        self._tasks_hash = call_in_child(check_tasks, tasks) if tasks.tasks else None

    def check_text(self, source: Source) -> Windows | None:
        """Before its variants are built."""
        if not self._cutter:
            return None
        return self._cutter.windows_for(
            source.checkpoint, source.config, source.name, lambda: _calibrations(self.model_folders)
        )

    def must_run(self, target: Target) -> bool:
        """Whether the outputs of its source are needed, and not yet stored."""
        reference = self._reference_of(target)
        return bool(reference and reference.missing(self._stages(reference.windows)[0]))

    def run_source(self, target: Target) -> None:
        """Ahead of the scores. If that fails, they will say so."""
        if reference := self._reference_of(target):
            try:
                reference.store(self._stages(reference.windows)[0], self._trusted)
            except OvbenchError as error:
                self._failures[reference.source.content_hash, reference.windows.digest] = str(error)

    def _reference_of(self, target: Target) -> Reference | None:
        if self.text and self.text.reference:
            with contextlib.suppress(OvbenchError):  # A variant is scored also when its source is gone.
                return self._first or Reference(source := target.source(), known(self.check_text(source)))
        return None

    def hold_against_first(self, sources: Sequence[Source]) -> None:
        """Every variant of these models is then scored on the same text, against the first source."""
        assert self._cutter
        self._first = Reference(
            sources[0], self._cutter.align(sources, lambda: _calibrations(self.model_folders))
        )

    def scores_of(self, planned: Planned) -> list[Score]:
        artifact, engine, windows, failure = planned.artifact, planned.engine, None, None
        if artifact.problem:
            raise InputError(artifact.problem)
        try:
            windows = self._windows_for(artifact)
        except OvbenchError as error:
            if isinstance(error, InputError) or not artifact.fails_alone:
                raise
            failure = error
        case = engine.settled(planned.case)
        subject = engine.subject(case, artifact)
        shared = [
            case.model_dump(),
            subject.model_dump(),
            engine.scoring_settings(),
            environment_hash(case.device),
        ]
        inputs: dict[bool, object] = {}
        if self.text:
            other = self._other_model(artifact)
            against = [other.source.content_hash, other.windows.digest] if other else self.text.reference
            inputs[True] = [windows and windows.identity(), against]
        inputs |= {False: self._tasks_hash} if self._tasks_hash else {}
        return [
            Score(
                self,
                replace(planned, case=case),
                subject,
                hash_json([shared, given])[:24],
                on_text,
                windows,
                failure,
            )
            for on_text, given in inputs.items()
        ]

    def fill(self, score: Score, record: Record) -> None:
        planned = score.planned
        with TimeLimit(self._workspace.time_limit).running():
            job = Job(score.case, planned.artifact, self._workspace, record.inputs_folder)
            model, findings = planned.engine.scored(job, generates=not score.on_text)
            record.take(findings)
            if score.on_text:
                self._score_text(score, model, record)
            else:
                say(f"Running {', '.join(self._tasks.tasks)} on {score.case.short_name} ...")
                scores, everything = call_in_child(run_tasks, model, self._tasks, self._trusted)
                record.result.tasks, record.result.executed.properties["lm_eval"] = scores, everything
            planned.artifact.require_unchanged()

    def _windows_for(self, artifact: Artifact) -> Windows | None:
        if not (self._cutter and (tokenizer := artifact.tokenizer)):
            return None
        folders = {self._workspace.models / artifact.model, *artifact.model_folders, *self.model_folders}
        config, name = artifact.config | {"vocab_size": artifact.vocabulary}, artifact.name or artifact.model
        return self._cutter.windows_for(tokenizer, config, name, lambda: _calibrations(folders))

    def _score_text(self, score: Score, model: Scored, record: Record) -> None:
        options, windows, artifact = self.text, score.windows, score.planned.artifact
        if score.failure:
            raise score.failure
        assert options and windows
        for note in windows.notes:
            record.note(note)
        _note_overlap(artifact, windows, record)
        reference = self._reference_for(score) if options.reference else None
        if isinstance(reference, str):
            record.note(f"It was not compared with its source. {reference}")
            reference, record.result.key = (
                None,
                None if artifact.source_hash else score.key,
            )  # It may come back.
        is_alike = reference and _predicts_same_tokens(reference, windows, artifact)
        means, precision = self._run_stages(score, model, reference if is_alike else None)
        scored = sorted(means)
        measures = {name: [means[index][name] for index in scored] for name in means[0]}
        further: dict[str, object] = {}
        if len(scored) < len(windows.tokens):
            further["planned_windows"], record.result.key = len(windows.tokens), score.keys[-1]
        if reference and self._other_model(artifact):
            further["reference_model"] = name = reference.source.name
            record.note(f"Its quality is held against {name}, and not against its own source.")
            further |= {} if is_alike else self._by_bytes(reference, windows)
        counts = windows.counts[scored].tolist()
        loss = statistics.fmean(measures["window_losses"], counts)
        if not (loss < _LARGEST_LOSS and all(map(math.isfinite, itertools.chain(*measures.values())))):
            raise OvbenchError("Its logits are not finite. Rebuild it with a milder recipe.")
        record.correct(inference_precision=precision)
        record.result.quality = Quality.model_validate(
            {
                "perplexity": math.exp(loss),
                "text": windows.text.name,
                "text_sha256": windows.text.sha256,
                "window": windows.tokens.shape[1],
                "windows_start_with_bos": windows.start_with_bos,
                "answer_tokens": counts if windows.text.conversations else [],
                "window_tokens": counts,
                "window_bytes": [windows.scored_bytes[index] for index in scored],
                "allowed_increase": options.max_perplexity_increase,
                **measures,
                **further,
            }
        )

    def _stages(self, windows: Windows, *, of_floats: bool = False) -> list[range]:
        stages = stages_of(len(windows.tokens), LEAST_WINDOWS_OF_FLOATS if of_floats else LEAST_WINDOWS)
        return stages if self.in_stages else stages[-1:]

    def _run_stages(
        self, score: Score, model: Scored, reference: Reference | None
    ) -> tuple[dict[int, Means], str]:
        """Also the inference precision that ran."""
        means, limit = dict[int, Means](), known(self.text).max_perplexity_increase or 0
        windows, subject = known(score.windows), score.subject
        of_floats = (subject.weight_bits or 0) >= 16 and (subject.sparsity or 0) < 0.1
        stages = self._stages(windows, of_floats=of_floats)[0 if reference else -1 :]
        while True:
            if reference:
                reference.store(stages[0], self._trusted)
            # One process goes as far as the source has run.
            ready = [stage for stage in stages if not (reference and reference.missing(stage))]
            given = (model, windows, ready, means, limit, reference, self._with_samples, self._trusted)
            means, samples, precision = call_in_child(score_windows, *given)
            for prompt, continuation in samples:  # They quote the text, so no result holds them.
                say(f"{model.case.short_name} continues {prompt!r} with {continuation!r}")
            if not (stages := stages[len(ready) :]) or is_settled(means, windows.counts, limit):
                return means, precision

    def _reference_for(self, score: Score) -> Reference | str:
        """It runs the source for the first stage, unless that is stored. Or it says why there are none."""
        artifact, windows = score.planned.artifact, score.windows
        if not (windows and (content := artifact.source_hash)):
            return "ovbench did not build it, and does not know that."
        if (key := (content, windows.digest)) not in self._failures:
            try:
                source = artifact.source if isinstance(artifact, Checkpoint) else None
                if not self._first and artifact.origin:
                    source = source_of(artifact.origin.source, self._workspace.models)
                reference = self._first or Reference(known(source), windows)
                reference.store(self._stages(reference.windows)[0], self._trusted)
                return reference
            except OvbenchError as error:
                self._failures[key] = str(error)
        return self._failures[key]

    def _other_model(self, artifact: Artifact) -> Reference | None:
        return (
            self._first if self._first and self._first.source.content_hash != artifact.source_hash else None
        )

    @functools.cached_property
    def _first_losses(self) -> list[float]:
        return call_in_child(losses_of, known(self._first))

    def _by_bytes(self, reference: Reference, windows: Windows) -> dict[str, object]:
        """The reference's losses on as many bytes, for each of this model's tokens."""
        ours, theirs = (np.maximum(1, side.scored_bytes) for side in (windows, reference.windows))
        tokens = reference.windows.counts * ours / theirs
        return {
            "reference_losses": (self._first_losses * tokens / windows.counts).tolist(),
            "token_ratio": float(windows.counts.sum() / tokens.sum()),
        }


def _predicts_same_tokens(reference: Reference, windows: Windows, artifact: Artifact) -> bool:
    is_own = reference.source.content_hash == artifact.source_hash
    has_same_head = is_own or reference.source.config.get("vocab_size") == artifact.vocabulary
    return has_same_head and reference.windows.digest == windows.digest


def _calibrations(model_folders: Iterable[Path]) -> list[TextRecord]:
    """Of all the model's variants and GGUF files, so that each is scored on the same chats."""
    texts = []
    for model_folder in model_folders:
        for folder in (*variant_folders(model_folder), *gguf_folders(model_folder)):
            with contextlib.suppress(InputError):
                made = read_manifest(folder) or read_record(folder)
                texts += [made.calibration] if made and made.calibration else []
    return texts


def _note_overlap(artifact: Artifact, windows: Windows, record: Record) -> None:
    calibration = artifact.origin.calibration if artifact.origin else None
    if calibration is None:
        return
    scored = windows.text.content[: sum(windows.scored_bytes)]
    share = 1 if calibration.sha256 == windows.text.sha256 else overlap.share_in(calibration.sketch, scored)
    if share >= overlap.TELLING_SHARE:
        record.note(
            f"About {share:.0%} of the scored text overlaps its calibration text, "
            "which flatters it. Use other --data."
        )
        warn(f"{record.result.case.variant}: {record.result.notes[-1].text}")

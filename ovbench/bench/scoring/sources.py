"""What variants are held against: their source's logits, answers and task scores, each computed once."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ovbench.artifacts.artifact import Artifact, Checkpoint
from ovbench.bench.scoring.answers import Answer, Prompts, answers_of_source
from ovbench.bench.scoring.perplexity import losses_of
from ovbench.bench.scoring.reference import Reference, stored_folder
from ovbench.bench.scoring.settings import TaskScoring
from ovbench.bench.scoring.tasks import TaskRun, run_tasks
from ovbench.bench.targets.target import source_of
from ovbench.engines.base import Workspace
from ovbench.engines.torch.scored import SourceModel
from ovbench.models.source import Source
from ovbench.results.schema import Case, TaskScore
from ovbench.system.child import call_in_child
from ovbench.system.console import status
from ovbench.system.errors import OvbenchError
from ovbench.system.files import write_atomically

_Made = TypeVar("_Made")
_TASK_SCORES = TypeAdapter(list[TaskScore])


class Sources:
    """Its methods raise OvbenchError where a source is gone or does not run, and do not try it again."""

    first: Source | None = None  # Where several models are held against one.

    def __init__(self, workspace: Workspace) -> None:
        self._models, self._trusted = workspace.models, workspace.trust_remote_code
        self._outcomes: dict[Hashable, Any] = {}

    def of(self, artifact: Artifact) -> Source:
        if source := self.first or (artifact.source if isinstance(artifact, Checkpoint) else None):
            return source
        if not (origin := artifact.origin):
            raise OvbenchError("ovbench did not build it, and does not know that.")
        return self._once(origin.source.model_dump_json(), lambda: source_of(origin.source, self._models))

    def other_than_own(self, artifact: Artifact) -> Source | None:
        return self.first if self.first and self.first.content_hash != artifact.source_hash else None

    def store_logits(self, reference: Reference, wanted: Sequence[int]) -> None:
        key = (reference.source.content_hash, reference.windows.digest, tuple(wanted))
        self._once(key, lambda: reference.store(wanted, self._trusted))
        del self._outcomes[key]  # Only a failure is final: another command may evict what was stored.

    def losses(self, reference: Reference) -> list[float]:
        """The source's own, for each of all its windows."""
        self.store_logits(reference, range(len(reference.windows)))
        key = (reference.source.content_hash, reference.windows.digest)
        return self._once(key, lambda: call_in_child(losses_of, reference))

    def answers(self, source: Source, asked: Prompts) -> list[Answer]:
        key = (source.content_hash, *asked.prompts, asked.most_tokens)
        return self._once(key, lambda: call_in_child(answers_of_source, source, asked, self._trusted))

    def tasks(self, source: Source, options: TaskScoring, tasks_hash: str, *, with_items: bool) -> TaskRun:
        """Its scores are kept with its logits. What it said is not."""
        path = stored_folder(source, tasks_hash) / "tasks.json"
        if not with_items:
            with contextlib.suppress(OSError, ValidationError):
                return TaskRun(_TASK_SCORES.validate_json(path.read_bytes()), [], {})
        run = self._once(path, functools.partial(self._run_tasks, source, options))
        with contextlib.suppress(OSError):
            write_atomically(path, _TASK_SCORES.dump_json(run.scores))
        return run

    def _run_tasks(self, source: Source, options: TaskScoring) -> TaskRun:
        status(f"Running {', '.join(options.tasks)} on {source.name} itself, to compare with ...")
        case = Case(model=source.name, variant="fp32", engine="torch", inference_precision="f32")
        return call_in_child(run_tasks, SourceModel(case, source, self._trusted), options, self._trusted)

    def _once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        if key not in self._outcomes:
            try:
                self._outcomes[key] = make()
            except OvbenchError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], OvbenchError):
            raise OvbenchError(str(outcome))
        return outcome

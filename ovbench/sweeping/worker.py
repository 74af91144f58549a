"""Performs a sweep's steps on this machine, which may be a node of Ray."""

import contextlib
import functools
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Artifact
from ovbench.artifacts.llama.gguf_file import GGUF_FOLDER, own_files_in
from ovbench.artifacts.locks import unused
from ovbench.artifacts.variant import SWEEP_MARK, is_variant, own_files_of
from ovbench.bench.executor import Executor
from ovbench.bench.planned import Planned
from ovbench.bench.request import Request
from ovbench.bench.scoring.scoring import Score
from ovbench.bench.targets.ggufs import given_files, made_files, missing_types
from ovbench.bench.targets.orders import Order, order_for
from ovbench.bench.targets.target import Target, resolve_target
from ovbench.compression.recipe.loading import NamedRecipe
from ovbench.compression.settings import Building
from ovbench.results.schema import Labels, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.sweeping.matrix import SweepSettings
from ovbench.sweeping.migrations import threads_of
from ovbench.sweeping.plan import Entry
from ovbench.sweeping.steps import Build, Delete, Step
from ovbench.system.console import warn
from ovbench.system.errors import InputError, OvbenchError, Skipped, explain
from ovbench.system.files import cache_folder, folder_lock
from ovbench.system.ownership import IsOwn, users_files
from ovbench.system.scratch import scratch_folder

Unbuilt = dict[str, OvbenchError]  # The reasons, by variant name.


@dataclass(frozen=True)
class SweepWorker:
    settings: SweepSettings
    keywords: dict[str, Any]  # Of all its cases.
    inputs: dict[str, dict[str, str | None]]  # For each case's labels.
    defaults: int

    def require_matches(self, entries: Sequence[Entry]) -> None:
        """Refuses stored variants that are not what the cases ask for, before any work."""
        building = [entry for entry in entries if entry.builds and not self.keywords.get("force")]
        for entry in {(entry.model.name, entry.variants.name): entry for entry in building}.values():
            if entry.variants.gguf and (self.keywords["out"] / entry.model.name / entry.builds[0]).exists():
                self._gguf_order(entry)
            for reference, named in zip(entry.variants.references, entry.variants.parts, strict=True):
                if is_variant(self.keywords["out"] / entry.model.name / named.name):
                    self._order(entry, reference, named)

    def perform(self, step: Step, unbuilt: Unbuilt, folder: RunFolder | None) -> Unbuilt:
        """Returns the variant that it could not build, if any. A step that measures needs a `folder`."""
        if isinstance(step, Build):
            name = step.entry.variants.name
            return {name: error} if name not in unbuilt and (error := self._build(step.entry)) else {}
        if isinstance(step, Delete):
            self.delete(step.model, step.variant)
        else:
            assert folder
            self._measure(step.group, unbuilt, folder)
        return {}

    def _build(self, entry: Entry) -> OvbenchError | None:
        """The variants that the case lacks. Returns why that failed."""
        if entry.skip_reason(on_this_machine=True):
            return None
        with _machine_alone():
            try:
                if entry.variants.gguf:
                    self._gguf_order(entry).build(self._building(entry), for_sweep=True)
                for reference, named in zip(entry.variants.references, entry.variants.parts, strict=True):
                    self._order(entry, reference, named).build(self._building(entry), for_sweep=True)
            except Exception as error:
                return explain(error).after("Its variant was not built.")
        return None

    def delete(self, model: str, variant: str) -> None:
        """Only a variant that a sweep built, and that nobody has added to or is using."""
        usual = self.keywords["out"] / model / variant
        is_gguf = usual.parent.name == GGUF_FOLDER
        for folder in (usual, *(usual.parent.glob(f"{usual.name}-*") if is_gguf else ())):
            if (folder / SWEEP_MARK).exists():
                self._delete(folder, own_files_in(folder) if is_gguf else own_files_of(folder))

    def _delete(self, folder: Path, is_own: IsOwn) -> None:
        if added := users_files(folder, is_own):
            return warn(f"{folder} is kept, as ovbench did not write {added[0]} in it.")
        try:
            with unused(folder), scratch_folder(folder.parent) as scratch:
                folder.rename(scratch / folder.name)
        except InputError:
            warn(f"{folder} is kept, as another ovbench process is using it.")

    def _measure(self, group: Sequence[Entry], unbuilt: Unbuilt, folder: RunFolder) -> None:
        """Leaves exactly one result for each case in `folder`."""
        records, timings, scores = dict[str, Record](), dict[str, Planned](), dict[str, Score]()
        request = Request.of(group[0].all_keywords(self.keywords), times=group[0].times)
        evaluation = functools.cache(request.start_evaluation)
        with _machine_alone(), Executor(folder, request) as executor:
            for entry in group:
                try:
                    if reason := entry.skip_reason(on_this_machine=True):
                        raise Skipped(reason)
                    if entry.builds and entry.variants.name in unbuilt:
                        raise unbuilt[entry.variants.name]
                    if entry.times:
                        timings[entry.key] = self._built(entry, executor)
                    else:
                        (scores[entry.key],) = evaluation().scores_of(self._built(entry, executor))
                except Exception as error:
                    records[entry.key] = self.ended(entry, folder, explain(error))
            measured = executor.measure(list(timings.values()), list(scores.values()))
            records |= zip([*timings, *scores], measured, strict=True)
            executor.keep_borrowed()
        for key, record in records.items():
            record.result.labels = self._labels(key)
            record.result.baseline = self.keywords.get("baseline")
            record.save()

    def _building(self, entry: Entry) -> Building:
        return Building.take(self.keywords | ({"calibration": None} if entry.model.synthetic else {}))

    def _order(self, entry: Entry, reference: str, named: NamedRecipe) -> Order:
        return order_for(self._target(entry, reference), {named.name: named}, self._building(entry))

    def _gguf_order(self, entry: Entry) -> Order:
        target = self._target(entry)
        return Order(target, [], missing_types(target, [entry.variants.name], self._building(entry)))

    def _target(self, entry: Entry, *recipe: str) -> Target:
        building = self._building(entry)
        return resolve_target(entry.model.reference, recipe, building.out, building.source_overrides)

    def _built(self, entry: Entry, holding: contextlib.ExitStack) -> Planned:
        name = entry.variants.name
        artifact: Artifact
        if entry.model.file:
            (file,) = given_files([Path(entry.model.reference)]).values()
            artifact = replace(file, name=name)
        elif entry.variants.gguf:
            (artifact,) = made_files(self._target(entry), [name], self._building(entry), holding)
        elif entry.builds:
            (artifact,) = self._target(entry, entry.variants.reference).variants(holding)
        else:
            artifact = self._target(entry, entry.variants.reference).checkpoint([name])
        asked = entry.planned.case
        threads = asked.threads or (None if asked.sockets else threads_of(self.defaults))
        case = asked.updated(model=artifact.model, threads=threads)
        return replace(entry.planned, case=case, artifact=artifact)

    def ended(self, entry: Entry, folder: RunFolder, error: OvbenchError) -> Record:
        """The result of a case that never started. It is not saved yet."""
        subject = Subject(path=entry.model.reference, fingerprint="", synthetic=entry.model.synthetic)
        status = "skipped" if isinstance(error, Skipped) else "failed"
        record = folder.new_record(entry.planned.case, subject, (status, entry.variants.name, entry.key))
        record.result.labels = self._labels(entry.key)
        record.mark(error)
        return record

    def _labels(self, key: str) -> Labels:
        named = self.settings.model_dump(include={"project", "run"})
        return Labels(case=key, defaults=self.defaults, **self.inputs.get(key, {}), **named)


@contextlib.contextmanager
def _machine_alone() -> Iterator[None]:
    """Sweeps on one machine take turns, and so do Ray nodes that share one."""
    with folder_lock(cache_folder() / f"sweeps-on-{platform.node()}"):
        yield

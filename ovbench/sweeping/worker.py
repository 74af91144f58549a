"""Builds a variant, or runs one group of cases, on this machine. Both executors call this."""

import contextlib
import platform
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.bench.plan import Planned
from ovbench.bench.request import Request
from ovbench.bench.scheduler import run_rounds
from ovbench.bench.trial import Trial
from ovbench.compression.settings import Building
from ovbench.compression.variants import BuildOptions
from ovbench.engines.base import Candidate
from ovbench.errors import OvbenchError, explain
from ovbench.results.schema import Labels, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.variant import Variant, is_variant
from ovbench.sweeping.matrix import SweepSettings
from ovbench.sweeping.plan import Entry
from ovbench.sweeping.subjects import own_overrides
from ovbench.system.files import cache_folder, folder_lock, write_atomically
from ovbench.targets import Target, resolve_target

_BUILT_BY_SWEEP = ".built-by-sweep"


@dataclass(frozen=True)
class SweepWorker:
    settings: SweepSettings
    keywords: dict[str, Any]  # Of all its cases.

    def build(self, entry: Entry) -> str | None:
        """The variants that the case lacks. Returns why that failed."""
        if entry.skip_reason(on_this_machine=True):
            return None
        building = Building.take(self.keywords)
        calibration = None if entry.model.synthetic else building.calibration
        options = BuildOptions(calibration, trust_remote_code=building.trust_remote_code)
        with _machine_alone():
            try:
                for part in entry.variants.references:
                    if (target := self._target(entry, part)).missing:
                        # Marked first, so that a kill cannot leave a variant that nothing deletes.
                        write_atomically(_mark_of(target.folders[0]), "")
                        target.build_missing(own_overrides(part, building.recipe_overrides), options)
            except Exception as error:
                return f"Its variant was not built. {explain(error)}"
        return None

    def delete(self, model: str, variant: str) -> None:
        """Only a variant that a sweep built."""
        folder = self.keywords["out"] / model / variant
        if _mark_of(folder).exists():
            with folder_lock(folder):
                if is_variant(folder):
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.deleted")))
                _mark_of(folder).unlink()

    def run(self, group: Sequence[Entry], unbuilt: dict[str, str], folder: RunFolder) -> None:
        """Leaves exactly one result for each case in `folder`. `unbuilt` has reasons, by variant name."""
        records: dict[str, Record] = {}
        trials, scored, evaluation = [], [], None
        request = Request.of(group[0].all_keywords(self.keywords), times=group[0].times)
        with _machine_alone():
            for entry in group:
                try:
                    if reason := entry.skip_reason(on_this_machine=True):
                        records[entry.key] = ended(entry, self.settings, folder, "skipped", reason)
                    elif entry.builds and entry.variants.name in unbuilt:
                        raise OvbenchError(unbuilt[entry.variants.name])
                    elif entry.times:
                        trials.append(Trial(self._built(entry), folder, request.workspace))
                        records[entry.key] = trials[-1].record
                    else:
                        evaluation, planned = evaluation or request.start_evaluation(), self._built(entry)
                        evaluation.add(planned.case, planned.candidate, planned.engine)
                        scored.append(entry.key)
                except Exception as error:
                    records[entry.key] = ended(entry, self.settings, folder, "failed", str(explain(error)))
            if trials:
                run_rounds(trials, request.schedule)
            if evaluation:
                records |= zip(scored, evaluation.run(folder), strict=True)
        for key, record in records.items():
            record.result.labels = labels_of(key, self.settings)
            record.result.baseline = self.keywords.get("baseline")
            record.save()

    def _target(self, entry: Entry, recipe: str) -> Target:
        building = Building.take(self.keywords)
        return resolve_target(entry.model.reference, [recipe], building.out, building.source_overrides)

    def _built(self, entry: Entry) -> Planned:
        target = self._target(entry, entry.variants.reference)
        if not entry.builds:
            candidate = target.source_candidate([entry.variants.name])
        elif target.hybrids:
            (candidate,) = target.hybrid_candidates()
        else:
            candidate = Candidate.of(Variant.open(target.folders[0]))
        case = entry.planned.case.model_copy(update={"model": candidate.model})
        return replace(entry.planned, case=case, candidate=candidate)


def labels_of(key: str, settings: SweepSettings) -> Labels:
    return Labels(case=key, project=settings.project, run=settings.run)


def ended(
    entry: Entry, settings: SweepSettings, folder: RunFolder, status: str, reason: str | None
) -> Record:
    """The result of a case that never started. It is not saved yet."""
    subject = Subject(path=entry.model.reference, fingerprint="", synthetic=entry.model.synthetic)
    record = folder.new_record(entry.planned.case, subject, (status, entry.variants.name, entry.key))
    record.result = record.result.model_copy(
        update={"status": status, "reason": reason, "labels": labels_of(entry.key, settings)}
    )
    return record


def _mark_of(variant: Path) -> Path:
    return variant.with_name(f".{variant.name}{_BUILT_BY_SWEEP}")


@contextlib.contextmanager
def _machine_alone() -> Iterator[None]:
    """Sweeps on one machine take turns, and so do Ray nodes that share one."""
    with folder_lock(cache_folder() / f"sweeps-on-{platform.node()}"):
        yield

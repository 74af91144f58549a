"""Builds a variant, or runs one group of cases, on this machine. Both executors call this."""

import contextlib
import json
import platform
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.bench.engines.runner import Runner
from ovbench.bench.runners import hybrid_runners, torch_runners, variant_runners
from ovbench.bench.scheduler import run_rounds
from ovbench.child import explain
from ovbench.compress.targets import Target, resolve_target
from ovbench.compress.variants import BuildOptions
from ovbench.errors import OvbenchError
from ovbench.evaluate.scoring import Evaluation
from ovbench.files import cache_folder, folder_lock
from ovbench.options import EvalOptions, RunOptions, as_overrides, parse_options
from ovbench.results.schema import Labels, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.variant import Variant, is_variant
from ovbench.sources.shaping import split_shaping
from ovbench.sweep.matrix import RUN_FLAGS, Matrix
from ovbench.sweep.plan import Entry, skip_reason
from ovbench.sweep.subjects import own_overrides

_BUILT_BY_SWEEP = ".built-by-sweep"


@dataclass(frozen=True)
class Workplace:
    settings: Matrix
    models: Path
    results: Path
    trust_remote_code: bool

    def build(self, entry: Entry) -> str | None:
        """The variants that the case lacks. Returns why that failed."""
        if skip_reason(entry, on_this_machine=True):
            return None
        with _machine_alone():
            try:
                for part in entry.variants.references:
                    target = self._target(entry, part)
                    if target.missing:
                        # Marked first, so that a kill cannot leave a variant that nothing deletes.
                        _mark_of(target.folders[0]).parent.mkdir(parents=True, exist_ok=True)
                        _mark_of(target.folders[0]).touch()
                        _, overrides = split_shaping(
                            own_overrides(part, as_overrides(self.settings.set)), False, None
                        )
                        calibration = None if entry.model.synthetic else self.settings.calibration
                        target.build_missing(
                            overrides, BuildOptions(calibration, trust_remote_code=self.trust_remote_code)
                        )
            except Exception as error:
                return f"Its variant was not built. {explain(error)}"
        return None

    def delete(self, model: str, variant: str) -> None:
        """Only a variant that a sweep built."""
        folder = self.models / model / variant
        if _mark_of(folder).exists():
            with folder_lock(folder):
                if is_variant(folder):
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.deleted")))
                _mark_of(folder).unlink()

    def run(self, group: Sequence[Entry], unbuilt: dict[str, str], folder: RunFolder) -> None:
        """Leaves exactly one result for each case in `folder`. `unbuilt` has reasons, by variant name."""
        records: dict[str, Record] = {}
        runners: list[Runner] = []
        scored: list[Entry] = []
        evaluation = None
        with _machine_alone():
            for entry in group:
                try:
                    if reason := skip_reason(entry, on_this_machine=True):
                        records[entry.key] = ended(entry, self.settings, folder, "skipped", reason)
                    elif entry.builds and entry.variants.name in unbuilt:
                        raise OvbenchError(unbuilt[entry.variants.name])
                    elif entry.point.evaluation:
                        evaluation = evaluation or Evaluation(self._eval_options(entry))
                        variant = Variant.open(self._target(entry, entry.variants.reference).folders[0])
                        evaluation.add_variant(variant, [str(entry.point.kernel)])
                        scored.append(entry)
                    else:
                        runners.append(self._runner(entry, folder))
                        records[entry.key] = runners[-1].record
                except Exception as error:
                    records[entry.key] = ended(entry, self.settings, folder, "failed", str(explain(error)))
            if runners:
                run_rounds(runners, self._run_options(group[0]))
            if evaluation:
                records |= zip((entry.key for entry in scored), evaluation.run(folder), strict=True)
        for key, record in records.items():
            record.result.labels = labels_of(key, self.settings)
            record.result.baseline = self.settings.baseline
            record.save()

    def _target(self, entry: Entry, recipe: str) -> Target:
        shaping, _ = split_shaping(as_overrides(self.settings.set), self.settings.synthetic, None)
        return resolve_target(entry.model.reference, [recipe], self.models, shaping)

    def _runner(self, entry: Entry, folder: RunFolder) -> Runner:
        options, target = self._run_options(entry), self._target(entry, entry.variants.reference)
        if entry.point.engine == "torch":
            return next(torch_runners(target, folder, options))
        for name, (prefiller, decoder) in target.hybrids.items():
            return next(hybrid_runners(name, Variant.open(prefiller), Variant.open(decoder), folder, options))
        return next(variant_runners(Variant.open(target.folders[0]), folder, options))

    def _shared_options(self) -> dict[str, Any]:
        return {
            "out": self.models,
            "results": self.results,
            "time_limit": self.settings.time_limit,
            "trust_remote_code": self.trust_remote_code,
        }

    def _run_options(self, entry: Entry) -> RunOptions:
        own = {key: getattr(entry.point, key) for key in RUN_FLAGS}
        named = {"recipe": entry.variants.name, "seconds": self.settings.seconds}
        return parse_options(RunOptions, own | named | self._shared_options())

    def _eval_options(self, entry: Entry) -> EvalOptions:
        return parse_options(EvalOptions, json.loads(entry.point.evaluation or "") | self._shared_options())


def labels_of(key: str, settings: Matrix) -> Labels:
    return Labels(case=key, project=settings.project, run=settings.run)


def ended(entry: Entry, settings: Matrix, folder: RunFolder, status: str, reason: str | None) -> Record:
    """The result of a case that never started. It is not saved yet."""
    subject = Subject(path=entry.model.reference, fingerprint="", synthetic=entry.model.synthetic)
    record = folder.new_record(entry.case(), subject, (status, entry.variants.name, entry.key))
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

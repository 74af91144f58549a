"""Scores variants and the PyTorch reference, each in a child process."""

import contextlib
import itertools
import math
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ovbench.engines.base import Candidate, Engine, Job, Scored, Workspace
from ovbench.errors import InputError, OvbenchError, Skipped
from ovbench.evaluation.perplexity import score_windows
from ovbench.evaluation.reference import Reference, write_reference
from ovbench.evaluation.settings import ChatUse, TaskScoring, TextScoring
from ovbench.evaluation.tasks import check_tasks, run_tasks
from ovbench.evaluation.windows import WindowCutter, Windows
from ovbench.results.schema import Case, Quality
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.llama.gguf_file import gguf_folders, read_record
from ovbench.runtime.manifest import TextRecord, read_manifest
from ovbench.runtime.variant import variant_folders
from ovbench.sources import overlap
from ovbench.sources.source import Source
from ovbench.system.child import call_in_child
from ovbench.system.console import say, warn
from ovbench.system.processes import TimeLimit
from ovbench.system.scratch import scratch_folder
from ovbench.targets.target import source_of

_LARGEST_LOSS = 700.0  # Beyond this, the exponential is no float.


@dataclass(frozen=True)
class _Entry:
    case: Case
    candidate: Candidate
    engine: Engine
    windows: Windows | None
    failure: str | None = None  # Of a GGUF file's own tokenizer.


class Evaluation:
    """Finds every problem with the text and the tasks before any long work."""

    def __init__(
        self,
        text: TextScoring | None,
        chats: ChatUse,
        tasks: TaskScoring,
        workspace: Workspace,
        *,
        with_samples: bool,
    ) -> None:
        self._text, self._tasks, self._workspace, self._with_samples = text, tasks, workspace, with_samples
        self._trusted = workspace.trust_remote_code
        self._cutter = WindowCutter(text, chats, self._trusted) if text else None
        self._entries: list[_Entry] = []
        self._begun: list[tuple[_Entry, str, Record]] = []
        self._references: dict[tuple[str, Windows], Reference | str] = {}
        if tasks.tasks:
            call_in_child(check_tasks, tasks)

    def check_text(self, source: Source, model_folder: Path) -> None:
        """Before its variants are built."""
        if self._cutter:
            self._cutter.windows_for(
                source.checkpoint, source.config, source.name, lambda: _calibrations([model_folder])
            )

    def add(self, case: Case, candidate: Candidate, engine: Engine) -> None:
        if candidate.problem:
            raise InputError(candidate.problem)
        windows = failure = None
        try:
            windows = self._windows_for(candidate)
        except OvbenchError as error:
            if isinstance(error, InputError) or not candidate.gguf:
                raise
            failure = str(error)
        case = engine.settled(case)  # `auto` may be a precision that is here already.
        if not any(entry.case == case and entry.candidate is candidate for entry in self._entries):
            self._entries.append(_Entry(case, candidate, engine, windows, failure))

    def _windows_for(self, candidate: Candidate) -> Windows | None:
        cutter, file = self._cutter, candidate.gguf
        if not cutter or (candidate.is_gguf and (not file or file.damage)):
            return None
        folders = {
            self._workspace.models / candidate.model,
            *(variant.folder.parent for variant in candidate.variants),
            *([file.path.absolute().parents[2]] if file and file.record else ()),
        }
        if file:
            place = (file.tokenizer, candidate.config, candidate.name)
        elif candidate.source:
            place = (candidate.source.checkpoint, candidate.config, candidate.model)
        else:
            (variant,) = candidate.variants
            place = (variant.folder, variant.config | {"vocab_size": variant.vocabulary}, variant.name)
        return cutter.windows_for(*place, lambda: _calibrations(folders))

    def begin(self, folder: RunFolder) -> list[Record]:
        """The results that `run` will fill. Until then they read as unfinished."""
        kinds = ["quality"] * bool(self._text) + ["tasks"] * bool(self._tasks.tasks)
        for entry, kind in itertools.product(self._entries, kinds):
            case, subject = entry.case, entry.engine.subject(entry.case, entry.candidate)
            detail = {"variants": case.kernel, "source": case.device, "gguf": case.engine}[entry.engine.runs]
            record = folder.new_record(
                case, subject, (kind, case.variant, detail, *filter(None, [case.kv_dtype]))
            )
            record.save_unfinished("it was not scored")
            self._begun.append((entry, kind, record))
        self._entries = []
        return [record for *_, record in self._begun]

    def run(self, folder: RunFolder, kept: Path | None = None) -> None:
        """More may be added and run afterwards, if the source's logits are `kept` in a folder meanwhile."""
        begun, self._begun = self._begun, []
        with contextlib.nullcontext(kept) if kept else scratch_folder(folder.results) as scratch:
            for entry, kind, record in begun:
                with _ending(record), TimeLimit(self._workspace.time_limit).running():
                    if kind == "quality":
                        self._score_text(scratch, entry, record)
                    else:
                        self._score_tasks(entry, record)
                    entry.candidate.require_unchanged()

    def _open(self, entry: _Entry, record: Record, *, generates: bool) -> Scored:
        job = Job(entry.case, entry.candidate, self._workspace, record.inputs_folder)
        model, findings = entry.engine.scored(job, generates=generates)
        record.take(findings)
        return model

    def _score_text(self, scratch: Path, entry: _Entry, record: Record) -> None:
        options, windows, model = self._text, entry.windows, self._open(entry, record, generates=False)
        if entry.failure:
            raise OvbenchError(entry.failure)
        assert options and windows
        for note in windows.notes:
            record.note(note)
        _note_overlap(entry, windows, record)
        reference = self._reference(entry, windows, scratch) if options.reference else None
        if isinstance(reference, str):
            record.note(f"It was not compared with its source. {reference}")
            reference = None
        measures, samples, precision = call_in_child(
            score_windows, model, windows, reference, self._with_samples, self._trusted
        )
        counts = windows.scored.sum(axis=1).tolist()
        loss = statistics.fmean(measures["window_losses"], counts)
        if not (loss < _LARGEST_LOSS and all(map(math.isfinite, itertools.chain(*measures.values())))):
            raise OvbenchError("Its logits are not finite. Rebuild it with a milder recipe.")
        for prompt, continuation in samples:  # They quote the text, so no result holds them.
            say(f"{entry.case.short_name} continues {prompt!r} with {continuation!r}")
        record.correct(inference_precision=precision)
        record.result.quality = Quality.model_validate(
            {
                "perplexity": math.exp(loss),
                "text": windows.text.name,
                "text_sha256": windows.text.sha256,
                "window": windows.tokens.shape[1],
                "windows_start_with_bos": windows.start_with_bos,
                "answer_tokens": counts if windows.text.conversations else [],
                "allowed_increase": options.max_perplexity_increase,
                **measures,
            }
        )

    def _score_tasks(self, entry: _Entry, record: Record) -> None:
        model, case = self._open(entry, record, generates=True), entry.case
        say(f"Running {', '.join(self._tasks.tasks)} on {case.short_name} ...")
        scores, everything = call_in_child(run_tasks, model, self._tasks, self._trusted)
        record.result.tasks, record.result.executed.properties["lm_eval"] = scores, everything

    def _reference(self, entry: _Entry, windows: Windows, scratch: Path) -> Reference | str:
        """Or why there is none."""
        source, made = entry.candidate.source, entry.candidate.made_from
        content = source.content_hash if source else made and made.sha256
        if not content:
            return "ovbench did not build it, and does not know that."
        if (content, windows) not in self._references:
            try:
                source = source_of(made, self._workspace.models) if made else source
                assert source
                folder = Path(tempfile.mkdtemp(dir=scratch))
                found = call_in_child(write_reference, source, windows, folder, self._trusted)
                self._references[content, windows] = found
            except OvbenchError as error:
                self._references[content, windows] = str(error)
        return self._references[content, windows]


def _calibrations(model_folders: Iterable[Path]) -> list[TextRecord]:
    """Of all the model's variants and GGUF files, so that each is scored on the same chats."""
    texts = []
    for model_folder in model_folders:
        for folder in (*variant_folders(model_folder), *gguf_folders(model_folder)):
            with contextlib.suppress(InputError):
                made = read_manifest(folder) or read_record(folder)
                texts += [made.calibration] if made and made.calibration else []
    return texts


def _note_overlap(entry: _Entry, windows: Windows, record: Record) -> None:
    calibration = entry.candidate.calibration
    if calibration is None:
        return
    scored = windows.text.content[: windows.scored_characters]
    share = 1 if calibration.sha256 == windows.text.sha256 else overlap.share_in(calibration.sketch, scored)
    if share >= overlap.TELLING_SHARE:
        record.note(
            f"About {share:.0%} of the scored text overlaps its calibration text, "
            "which flatters it. Use other --data."
        )
        warn(f"{entry.case.variant}: {record.result.notes[-1].text}")


@contextlib.contextmanager
def _ending(record: Record) -> Iterator[None]:
    try:
        yield
    except Skipped as reason:
        record.end(reason)
    except OvbenchError as error:
        record.end(error.after("Scoring failed."))
    else:
        record.end()

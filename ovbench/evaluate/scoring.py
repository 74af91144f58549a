"""Scores variants and the PyTorch reference, each in a child process."""

import contextlib
import functools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.child import TimeLimit, call_in_child
from ovbench.compress.targets import source_of
from ovbench.console import say, warn
from ovbench.errors import OvbenchError, Skipped
from ovbench.evaluate.candidates import Model, OpenVinoModel, TorchModel
from ovbench.evaluate.perplexity import score_windows
from ovbench.evaluate.reference import Reference, write_reference
from ovbench.evaluate.tasks import check_tasks, run_tasks
from ovbench.evaluate.windows import WindowCutter, Windows
from ovbench.machine import this_machine
from ovbench.options import FLOAT_NAMES, EvalOptions
from ovbench.results.schema import Case, Quality, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.runnable import Runnable, kernels_for
from ovbench.runtime.variant import Variant, subject_of_source
from ovbench.sources import overlap
from ovbench.sources.source import Source

_LARGEST_LOSS = 700.0  # Beyond this, the exponential is no float.
_TELLING_OVERLAP = 0.05


@dataclass(frozen=True)
class _Entry:
    case: Case
    subject: Subject
    origin: Variant | Source
    windows: Windows | None


class Evaluation:
    """Finds every problem with the text and the tasks before any long work."""

    def __init__(self, options: EvalOptions, inference_precision: str = "f32") -> None:
        self._options = options
        self._precision = inference_precision
        self._cutter = WindowCutter(options) if options.scores_text else None
        self._entries: list[_Entry] = []
        self._references: dict[tuple[str, Windows], Reference | str] = {}
        if options.tasks:
            call_in_child(check_tasks, options)

    def add_variant(self, variant: Variant, kernels: Sequence[str] | None = None) -> None:
        config = variant.config | {"vocab_size": variant.vocabulary}
        windows = self._cutter.windows_for(variant.folder, config, variant.name) if self._cutter else None
        for kernel in kernels_for(variant, kernels or self._options.kernel):
            case = self._case(variant.model, variant.name, "openvino", self._precision, kernel=kernel)
            self._entries.append(_Entry(case, variant.subject(), variant, windows))

    def add_checkpoint(self, model: str, source: Source) -> None:
        windows = self._cutter.windows_for(source.checkpoint, source.config, model) if self._cutter else None
        for device in self._options.device:
            for precision in self._options.torch_precisions(device):
                case = self._case(model, FLOAT_NAMES[precision], "torch", precision, device=device)
                self._entries.append(_Entry(case, subject_of_source(source, precision), source, windows))

    def run(self, folder: RunFolder) -> list[Record]:
        records = []
        with tempfile.TemporaryDirectory(prefix=".ovbench-", dir=folder.results) as scratch:
            for entry in self._entries:
                works: dict[str, Callable[[_Entry, Record], None]] = {}
                if entry.windows:
                    works["quality"] = functools.partial(self._score_text, Path(scratch))
                if self._options.tasks:
                    works["tasks"] = self._score_tasks
                for name, work in works.items():
                    detail = entry.case.device if entry.case.engine == "torch" else entry.case.kernel
                    records.append(
                        folder.new_record(
                            entry.case, entry.subject.model_copy(), (name, entry.case.variant, detail)
                        )
                    )
                    with _ending(records[-1]), TimeLimit(self._options.time_limit).running():
                        work(entry, records[-1])
        return records

    def _case(self, model: str, variant: str, engine: str, precision: str, **keys: str) -> Case:
        threads = this_machine().default_threads("latency")
        known = {"model": model, "variant": variant, "engine": engine, "inference_precision": precision}
        return Case.model_validate(known | keys | {"threads": threads})

    def _open(self, entry: _Entry, record: Record, graph: str) -> Model:
        if isinstance(entry.origin, Source):
            return TorchModel(entry.case, entry.origin, self._options.trust_remote_code)
        runnable = Runnable.open(entry.origin, entry.case.kernel, None, self._options.graph_cache)
        ir = runnable.graph(graph)
        record.result.notes += runnable.notes()
        record.result.subject.weight_bytes = ir.bin.stat().st_size
        return OpenVinoModel(entry.case, entry.origin.folder, ir, runnable.library)

    def _score_text(self, scratch: Path, entry: _Entry, record: Record) -> None:
        options, windows, model = self._options, entry.windows, self._open(entry, record, "stored")
        assert windows
        _note_overlap(entry, windows, record)
        reference = self._reference(entry, windows, scratch) if options.reference else None
        if isinstance(reference, str):
            record.note(f"It was not compared with its source. {reference}")
            reference = None
        measures, samples, precision = call_in_child(
            score_windows, model, windows.tokens, reference, options.shows_samples, options.trust_remote_code
        )
        loss = statistics.fmean(measures["window_losses"])
        if not loss < _LARGEST_LOSS:
            raise OvbenchError("Its logits are not finite. Rebuild it with a milder recipe.")
        record.correct(inference_precision=precision)
        record.result.quality = Quality.model_validate(
            {
                "perplexity": math.exp(loss),
                "text": windows.text.name,
                "text_sha256": windows.text.sha256,
                "window": windows.tokens.shape[1],
                "samples": samples,
                "allowed_increase": options.max_perplexity_increase,
                **measures,
            }
        )

    def _score_tasks(self, entry: _Entry, record: Record) -> None:
        model = self._open(entry, record, "stateful")
        say(
            f"Running {', '.join(self._options.tasks)} on {entry.case.variant}, {entry.case.kernel} kernel "
            "..."
        )
        record.result.tasks, record.result.executed.properties["lm_eval"] = call_in_child(
            run_tasks, model, self._options
        )

    def _reference(self, entry: _Entry, windows: Windows, scratch: Path) -> Reference | str:
        """Or why there is none."""
        origin = entry.origin
        if isinstance(origin, Source):
            content = entry.subject.fingerprint
        elif origin.manifest:
            content = origin.manifest.source.sha256
        else:
            return "ovbench did not build it, and does not know that."
        if (content, windows) not in self._references:
            try:
                source = origin if isinstance(origin, Source) else source_of(origin, self._options.out)
                folder = Path(tempfile.mkdtemp(dir=scratch))
                found = call_in_child(
                    write_reference, source, windows.tokens, folder, self._options.trust_remote_code
                )
                self._references[content, windows] = found
            except OvbenchError as error:
                self._references[content, windows] = str(error)
        return self._references[content, windows]


def _note_overlap(entry: _Entry, windows: Windows, record: Record) -> None:
    calibration = (
        entry.origin.manifest.calibration
        if isinstance(entry.origin, Variant) and entry.origin.manifest
        else None
    )
    if calibration is None:
        return
    scored = windows.text.content[: windows.scored_characters]
    share = 1 if calibration.sha256 == windows.text.sha256 else overlap.share_in(calibration.sketch, scored)
    if share >= _TELLING_OVERLAP:
        record.note(
            f"About {share:.0%} of the scored text overlaps its calibration text, which flatters it. Use "
            "other --data."
        )
        warn(f"{entry.case.variant}: {record.result.notes[-1]}")


@contextlib.contextmanager
def _ending(record: Record) -> Iterator[None]:
    try:
        yield
    except Skipped as reason:
        record.end("skipped", str(reason))
    except OvbenchError as error:
        record.end("failed", f"Scoring failed. {error}")
    else:
        record.end("ok")

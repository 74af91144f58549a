"""Builds variants: checks all that can be checked, exports once, and walks the blocks."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ovbench.compression.assemble.draft import Draft
from ovbench.compression.assemble.exporting import export_skeleton, require_exportable, try_export
from ovbench.compression.duration import build_seconds
from ovbench.compression.estimate import require_room
from ovbench.compression.plan import Job, must_build
from ovbench.compression.prune.blocks import is_already_sparse, require_pattern_fits
from ovbench.compression.recipe.schema import Calibration, Prune, Recover
from ovbench.compression.schemes.base import Scheme
from ovbench.compression.train.student import Student
from ovbench.compression.walk import walk
from ovbench.compression.windows import random_windows, sample_windows
from ovbench.models.config import context_limit
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.sizes import Sizes
from ovbench.models.source import Source
from ovbench.system.console import format_bytes, format_seconds, say, status, warn
from ovbench.system.errors import Cause, InputError, OvbenchError
from ovbench.system.files import folder_lock
from ovbench.system.machine import usable_cpus
from ovbench.system.scratch import scratch_folder
from ovbench.text.corpus import Text, tokenize
from ovbench.text.tokenizer import load_tokenizer

_SYNTHETIC = "Synthetic weights: masks are random, and nothing was calibrated on text."
# Variants that agree on these share one pass through the blocks.
_Pass = tuple[Prune | None, Recover | None, Calibration | None, Scheme | None]


@torch.no_grad()
def build(
    source: Source, jobs: Sequence[Job], text: Text | None, *, force: bool, trust_remote_code: bool
) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    builder = _Builder(source, jobs, text, trust_remote_code)
    with contextlib.ExitStack() as stack:
        # Locked in one order, so that two builds cannot wait for each other.
        for job in sorted(jobs, key=lambda job: job.name):
            stack.enter_context(folder_lock(job.folder))
        drafts = [
            Draft(job) for job in jobs if must_build(job, force)
        ]  # Another process may have built some.
        if drafts:
            builder.build(drafts, stack.enter_context(scratch_folder()))


class _Builder:
    def __init__(
        self, source: Source, jobs: Sequence[Job], text: Text | None, trust_remote_code: bool
    ) -> None:
        self._trust_remote_code = trust_remote_code
        self._model = model = MetaModel(source, trust_remote_code)
        require_exportable(model)
        for job in jobs:
            if job.recipe.prune:
                require_pattern_fits(model, job.recipe.prune)
            job.recipe.scheme.require_fit(model, job.name)
        if source.synthetic:
            _require_patterns_match(model)
        self._estimate = require_room(model, jobs)
        budgets = [job.recipe.calibration for job in jobs if job.recipe.needs_text]
        self._tokens = np.empty(0, np.int64)
        self._windows = dict.fromkeys(budgets, random_windows(model, context_limit(source.config)))
        if text and budgets:
            tokenizer = load_tokenizer(source.checkpoint, trust_remote_code)
            self._tokens = tokenize(text, tokenizer, model.embedding.outputs)
            self._windows = {
                budget: sample_windows(self._tokens, budget, text, tokenizer) for budget in budgets
            }
        if source.needs_download():
            try_export(source, trust_remote_code)
        self._weights = open_weights(model)
        model.attach(self._weights)

    def build(self, drafts: Sequence[Draft], scratch: Path) -> None:
        memory, disk = format_bytes(self._estimate.memory), format_bytes(self._estimate.disk)
        status(f"This takes about {memory} of memory and {disk} of disk.")
        self._say_duration(drafts)
        status("Exporting the graph ...")
        self._skeleton = export_skeleton(self._another_model(), scratch)
        self._choose_device(drafts)
        self._explain_schemes(drafts)
        for (prune, recover, calibration, _), sharing in self._passes(drafts).items():
            self._make(sharing, prune, recover, calibration)

    def _make(
        self,
        drafts: Sequence[Draft],
        prune: Prune | None,
        recover: Recover | None,
        calibration: Calibration | None,
    ) -> None:
        model, windows = self._model, self._windows[calibration] if calibration else None
        if calibration and windows is not None and self._tokens.size and len(windows) < calibration.samples:
            _note(
                drafts,
                f"The chats fill only {len(windows)} of its {calibration.samples} calibration windows.",
            )
        students = [
            Student(draft) for draft in drafts if draft.job.recipe.distill and not model.source.synthetic
        ]
        direct = [draft for draft in drafts if draft not in [student.final for student in students]]
        with _discarded_when_hopeless([*drafts, *(student.draft for student in students)]):
            if walking := direct + [student.draft for student in students if not student.is_pruned()]:
                walk(model, walking, windows, prune, recover)
            for student in students:
                student.mark_pruned()
            for draft in direct:
                draft.finish(model, self._skeleton, pruned_here=prune is not None)
            for student in students:
                teacher = self._another_model()
                teacher.move_to(model.device)
                student.train(model, teacher, self._tokens)
                walk(model, [student.final], windows)
                student.final.finish(model, self._skeleton, pruned_here=prune is not None)
                student.draft.discard()
                model.replacements = {}

    def _say_duration(self, drafts: Sequence[Draft]) -> None:
        """Progress gives an estimate only after a block, and one block of a large model takes minutes."""
        source = self._model.source
        if (sizes := Sizes.of(source.config)) and not source.synthetic and not torch.cuda.is_available():
            seconds = build_seconds([draft.job.recipe for draft in drafts], sizes)
            status(f"From the start, it takes roughly {format_seconds(seconds)}.")

    def _another_model(self) -> MetaModel:
        model = MetaModel(self._model.source, self._trust_remote_code)
        model.attach(self._weights)
        return model

    def _choose_device(self, drafts: Sequence[Draft]) -> None:
        if self._model.source.synthetic:
            _note(drafts, _SYNTHETIC)
        elif any(draft.job.recipe.needs_text for draft in drafts) and torch.cuda.is_available():
            self._model.move_to(torch.device("cuda"))
            _note(drafts, f"Pruned and calibrated on {torch.cuda.get_device_name()}.")

    def _explain_schemes(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            scheme = draft.job.recipe.scheme
            if self._model.is_quantized and not scheme.keeps_checkpoint:
                draft.notes.append(
                    "It starts from dequantized weights, and so rounds twice. --recipe keep does not."
                )
                warn(f"{draft.job.name}: {draft.notes[-1]}")
            for note in scheme.notes(self._model):
                _note([draft], note)

    def _passes(self, drafts: Sequence[Draft]) -> dict[_Pass, list[Draft]]:
        prunings = {draft.job.recipe.prune for draft in drafts}
        needless = {prune for prune in prunings if prune and is_already_sparse(self._model, prune)}
        passes: dict[_Pass, list[Draft]] = {}
        for draft in drafts:
            recipe = draft.job.recipe
            if recipe.prune in needless:
                _note(
                    [draft],
                    "The checkpoint was already this sparse: its zeros are kept, and it is not pruned again.",
                )
                recipe = recipe.model_copy(update={"prune": None, "recover": None})
            recover = None if self._model.source.synthetic else recipe.recover
            calibration = recipe.calibration if recipe.needs_text else None
            fitted = recipe.scheme if recipe.scheme.fits_blocks and not recipe.distill else None
            passes.setdefault((recipe.prune, recover, calibration, fitted), []).append(draft)
        return passes


def _require_patterns_match(model: MetaModel) -> None:
    slots = (*model.block_slots, model.head)
    for pattern in model.source.float_activations:
        if not any(slot.is_named(pattern) for slot in slots):
            layers = ", ".join(dict.fromkeys(slot.name.rpartition(".")[2] for slot in slots))
            raise InputError(f"The card's float_activations: no layer matches '{pattern}'. It has {layers}.")


def _note(drafts: Sequence[Draft], note: str) -> None:
    say(note)
    for draft in drafts:
        draft.notes.append(note)


@contextlib.contextmanager
def _discarded_when_hopeless(drafts: Sequence[Draft]) -> Iterator[None]:
    """Drafts outlive a kill or a lack of room, and the same command resumes them."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise OvbenchError(
            "The GPU ran out of memory. "
            "Free some, or run again with CUDA_VISIBLE_DEVICES= to go on with the CPU.",
            Cause.OUT_OF_MEMORY,
        ) from None
    except (OSError, MemoryError):
        raise
    except Exception:
        for draft in drafts:
            draft.discard()
        raise

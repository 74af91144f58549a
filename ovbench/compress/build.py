"""Builds variants: checks all that can be checked, exports once, and walks the blocks."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ovbench.compress import synthetic
from ovbench.compress.draft import Draft
from ovbench.compress.estimate import require_room
from ovbench.compress.hollow import HollowModel, Weights
from ovbench.compress.plan import Job, must_build
from ovbench.compress.prune.blocks import is_already_sparse, require_pattern_fits
from ovbench.compress.recipe import Calibration, Prune
from ovbench.compress.skeleton import export_skeleton
from ovbench.compress.stream import sample_windows
from ovbench.compress.walk import walk
from ovbench.console import format_bytes, say
from ovbench.errors import OvbenchError
from ovbench.files import folder_lock
from ovbench.machine import usable_cpus
from ovbench.sources.checkpoint import Checkpoint
from ovbench.sources.config import context_limit
from ovbench.sources.source import Source
from ovbench.sources.synthetic import SyntheticWeights
from ovbench.sources.text import Text, load_tokenizer, tokenize

# Variants that agree on these share one pass through the blocks.
_Pass = tuple[Prune | None, Calibration | None]


@torch.no_grad()
def build(
    source: Source, jobs: Sequence[Job], text: Text | None, *, force: bool, trust_remote_code: bool
) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    model = HollowModel(source, trust_remote_code)
    for job in jobs:
        if job.recipe.prune:
            require_pattern_fits(model, job.recipe.prune)
    if source.synthetic:
        synthetic.require_patterns_match(model)
    estimate = require_room(model, jobs)
    windows = _calibration_windows(model, jobs, text, trust_remote_code)
    weights = _open_weights(model)
    model.attach(weights)
    with contextlib.ExitStack() as stack:
        drafts = _claim(jobs, force, stack)
        if not drafts:
            return
        say(
            f"This takes about {format_bytes(estimate.memory)} of memory and {format_bytes(estimate.disk)} "
            "of disk."
        )
        say("Exporting the graph ...")
        exported = HollowModel(source, trust_remote_code)
        exported.attach(weights)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ovbench-")))
        skeleton = export_skeleton(exported, scratch)
        _choose_device(model, drafts)
        for (prune, calibration), sharing in _passes(model, drafts).items():
            with _discarded_when_hopeless(sharing):
                walk(model, sharing, windows[calibration] if calibration else None, prune)
                for draft in sharing:
                    draft.finish(model, skeleton, pruned_here=prune is not None)
                    say(f"Wrote {draft.job.folder}.")


def _open_weights(model: HollowModel) -> Weights:
    if model.source.synthetic:
        return SyntheticWeights()
    model.source.fetch_weights(model.parameters)
    return Checkpoint(model.source.checkpoint, model.module.base_model_prefix)


def _choose_device(model: HollowModel, drafts: Sequence[Draft]) -> None:
    if model.source.synthetic:
        note = synthetic.NOTE
    elif any(draft.job.recipe.needs_text for draft in drafts) and torch.cuda.is_available():
        model.move_to(torch.device("cuda"))
        note = f"Pruned and calibrated on {torch.cuda.get_device_name()}."
    else:
        return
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
            "The GPU ran out of memory. Free some, or run again with CUDA_VISIBLE_DEVICES= to go on with "
            "the CPU."
        ) from None
    except (OSError, MemoryError):
        raise
    except Exception:
        for draft in drafts:
            draft.discard()
        raise


def _calibration_windows(
    model: HollowModel, jobs: Sequence[Job], text: Text | None, trust_remote_code: bool
) -> dict[Calibration, torch.Tensor]:
    budgets = [job.recipe.calibration for job in jobs if job.recipe.needs_text]
    if model.source.synthetic:
        return dict.fromkeys(budgets, synthetic.random_windows(model, context_limit(model.source.config)))
    if text is None or not budgets:
        return {}
    tokenizer = load_tokenizer(model.source.checkpoint, trust_remote_code)
    tokens = tokenize(text, tokenizer, model.embedding.outputs)
    return {budget: sample_windows(tokens, budget, text.name) for budget in budgets}


def _claim(jobs: Sequence[Job], force: bool, stack: contextlib.ExitStack) -> list[Draft]:
    """Lock the variants, in one order so that two builds cannot wait for each other."""
    for job in sorted(jobs, key=lambda job: job.name):
        stack.enter_context(folder_lock(job.folder))
    return [Draft(job) for job in jobs if must_build(job, force)]  # Another process may have built some.


def _passes(model: HollowModel, drafts: Sequence[Draft]) -> dict[_Pass, list[Draft]]:
    prunings = {draft.job.recipe.prune for draft in drafts}
    needless = {prune for prune in prunings if prune and is_already_sparse(model, prune)}
    passes: dict[_Pass, list[Draft]] = {}
    for draft in drafts:
        recipe = draft.job.recipe
        if recipe.prune in needless:
            draft.notes.append(
                "The checkpoint was already this sparse: its zeros are kept, and it is not pruned again."
            )
            say(f"{draft.job.name}: {draft.notes[-1]}")
            recipe = recipe.model_copy(update={"prune": None})
        passes.setdefault((recipe.prune, recipe.calibration if recipe.needs_text else None), []).append(draft)
    return passes

"""Builds variants: checks all that can be checked, exports once, and walks the blocks."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from ovbench.compress.draft import Draft
from ovbench.compress.estimate import require_room
from ovbench.compress.hollow import HollowModel
from ovbench.compress.plan import Job, must_build
from ovbench.compress.prune.blocks import is_already_sparse, require_pattern_fits
from ovbench.compress.recipe import Calibration, Prune
from ovbench.compress.skeleton import export_skeleton
from ovbench.compress.stream import sample_windows
from ovbench.compress.walk import walk
from ovbench.console import say
from ovbench.files import folder_lock
from ovbench.machine import usable_cpus
from ovbench.sources.checkpoint import Checkpoint
from ovbench.sources.source import Source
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
    windows = _calibration_windows(model, jobs, text, trust_remote_code)
    require_room(model, jobs)
    source.fetch_weights(model.parameters)
    checkpoint = Checkpoint(source.folder, model.module.base_model_prefix)
    model.attach(checkpoint)
    with contextlib.ExitStack() as stack:
        drafts = _claim(jobs, force, stack)
        if not drafts:
            return
        say("Exporting the graph ...")
        exported = HollowModel(source, trust_remote_code)
        exported.attach(checkpoint)
        skeleton = export_skeleton(
            exported, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ovbench-")))
        )
        for (prune, calibration), sharing in _passes(model, drafts).items():
            walk(model, sharing, windows[calibration] if calibration else None, prune)
            for draft in sharing:
                draft.finish(model, skeleton, pruned_here=prune is not None)
                say(f"Wrote {draft.job.folder}.")


def _calibration_windows(
    model: HollowModel, jobs: Sequence[Job], text: Text | None, trust_remote_code: bool
) -> dict[Calibration, torch.Tensor]:
    budgets = [job.recipe.calibration for job in jobs if job.recipe.needs_text]
    if text is None or not budgets:
        return {}
    tokens = tokenize(text, load_tokenizer(model.source.folder, trust_remote_code), model.embedding.outputs)
    return {budget: sample_windows(tokens, budget, text.name) for budget in budgets}


def _claim(jobs: Sequence[Job], force: bool, stack: contextlib.ExitStack) -> list[Draft]:
    """Lock the variants, in one order so that two builds cannot wait for each other."""
    for job in sorted(jobs, key=lambda job: job.name):
        stack.enter_context(folder_lock(job.folder))
    drafts = []
    for job in jobs:
        if must_build(job, force):  # Another process may have built it meanwhile.
            drafts.append(Draft(job))
            stack.callback(drafts[-1].discard)
    return drafts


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

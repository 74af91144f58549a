"""What a build will take, so that one that cannot fit is refused before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ovbench.compression.plan import Job
from ovbench.compression.recipe.schema import Recipe
from ovbench.compression.schemes.base import LOGIT_COPIES, Footprint
from ovbench.models.meta_model import MetaModel
from ovbench.system.console import format_bytes
from ovbench.system.errors import Cause, InputError
from ovbench.system.machine import available_memory, free_disk
from ovbench.system.ownership import draft_of

# tools/build_cost.py holds these against real builds.
_LIBRARIES_BYTES = 1_400_000_000
_TRAINING_BYTES = 17  # A weight, its gradient, Adam's two moments and the mask.
_MASK_BYTES = 24  # For each weight of the matrix that is being ranked.
_ADMM_BYTES = 14  # The scaled matrix, the estimate, the dual and two masks.


@dataclass(frozen=True)
class Estimate:
    memory: int
    disk: int


def require_room(model: MetaModel, jobs: Sequence[Job]) -> Estimate:
    folder, layers = jobs[0].folder.parent, len(model.blocks)
    needed = Estimate(
        max(memory_needed(model, job.recipe) for job in jobs),
        sum(disk_needed(model, job.recipe, layers) for job in jobs),
    )
    resumable = (path for job in jobs for path in draft_of(job.folder).glob("*") if path.is_file())
    free = free_disk(folder) + sum(path.stat().st_size for path in resumable)
    if needed.disk > free:
        fitting = [
            n for n in range(1, layers) if sum(disk_needed(model, job.recipe, n) for job in jobs) < free
        ]
        cut_down = f", or --set model.layers={fitting[-1]}, which would fit" if fitting else ""
        raise InputError(
            f"This build needs about {format_bytes(needed.disk)} of disk in {folder}, "
            f"and {format_bytes(free)} is free. Free some space, or use --out on another disk{cut_down}.",
            Cause.DISK,
        )
    available = available_memory()
    if needed.memory > available:
        raise InputError(
            f"This build needs about {format_bytes(needed.memory)} of memory, and {format_bytes(available)} "
            f"is available. Free some, or {_what_would_fit(model, jobs, available)}.",
            Cause.OUT_OF_MEMORY,
        )
    return needed


def disk_needed(model: MetaModel, recipe: Recipe, layers: int) -> int:
    blocks = sum(block.size for block in model.blocks[:layers])
    widths = recipe.scheme.widths(model.source.declared_quantization().values.get("bits"))
    tables = int(widths.ends * sum(table.size for table in model.block_tables[:layers]))
    needed = widths.total(blocks, model.embedding.size, model.ties_head) + tables
    needed += 2 * _activation_bytes(model, recipe)
    # The pruned model, and a checkpoint of the training while it is replaced.
    return needed + (blocks * (4 + 2 * 12) if recipe.distill and not model.source.synthetic else 0)


def memory_needed(model: MetaModel, recipe: Recipe, *, synthetic: bool = False) -> int:
    """The larger of what the head and the largest block take."""
    slots = max(model.blocks, key=lambda block: block.size).slots
    block, largest = sum(slot.size for slot in slots), max(slot.size for slot in slots)
    # A matrix is read beside its 16-bit source.
    reading = max(6 * model.head.size, 4 * block + 2 * largest)
    if synthetic or model.source.synthetic:
        return _LIBRARIES_BYTES + max(reading, 5 * block)
    stages = [reading]
    logits = recipe.calibration.length * model.head.outputs
    on_cpu = not torch.cuda.is_available()
    if recipe.recover and on_cpu:
        stages.append(_TRAINING_BYTES * block + 4 * (model.head.size + LOGIT_COPIES * logits))
    if recipe.distill and on_cpu:
        activations = recipe.calibration.length * sum(
            slot.inputs + slot.outputs for slot in model.block_slots
        )
        stages.append((_TRAINING_BYTES + 4) * model.parameters + 4 * (activations + LOGIT_COPIES * logits))
    inputs = [group[0].inputs for group in max(model.blocks, key=lambda block: block.size).groups]
    footprint = Footprint(
        block,
        largest,
        model.head.size,
        logits,
        sum(inputs),
        max(inputs),
        recipe.calibration.samples * recipe.calibration.length,
    )
    stages.append(recipe.scheme.working_bytes(footprint))
    if recipe.prune:
        method = recipe.prune.method
        hessian = 4 * max(slot.inputs for slot in slots) ** 2 if method in ("admm", "sparsegpt") else 0
        working = _MASK_BYTES + (_ADMM_BYTES if method == "admm" else 0)
        stages.append(4 * block + max(4 * hessian, 2 * hessian + working * largest))
    return _LIBRARIES_BYTES + _activation_bytes(model, recipe) + max(stages)


def _activation_bytes(model: MetaModel, recipe: Recipe) -> int:
    copies = 3 if recipe.scheme.fits_blocks else 2 if recipe.recover else 1
    tokens = recipe.calibration.samples * recipe.calibration.length * copies
    width = sum(table.inputs for table in (model.embedding, *model.block_tables))
    return 4 * tokens * width if recipe.needs_text and not model.source.synthetic else 0


def _what_would_fit(model: MetaModel, jobs: Sequence[Job], available: int) -> str:
    def fits(samples: int) -> bool:
        budgets = (job.recipe.calibration.model_copy(update={"samples": samples}) for job in jobs)
        return all(
            memory_needed(model, job.recipe.model_copy(update={"calibration": budget})) <= available
            for job, budget in zip(jobs, budgets, strict=True)
        )

    samples = max(job.recipe.calibration.samples for job in jobs)
    while samples := samples // 2:
        if fits(samples):
            return f"--set calibration.samples={samples}, which would fit"
    if any(job.recipe.distill for job in jobs):
        return "use a GPU or a recipe without distillation, which holds the whole model"
    if all(memory_needed(model, job.recipe, synthetic=True) <= available for job in jobs):
        return "time it with --synthetic weights, which would fit"
    return "use a narrower model: memory follows one block and the head, not the number of layers"

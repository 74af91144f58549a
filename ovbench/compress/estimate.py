"""What a build will take, so that one that cannot fit is refused before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ovbench.compress.hollow import HollowModel
from ovbench.compress.plan import Job
from ovbench.compress.quantize import NNCF_BATCH_WEIGHTS
from ovbench.compress.recipe import Recipe
from ovbench.console import format_bytes
from ovbench.errors import InputError
from ovbench.files import draft_of
from ovbench.machine import available_memory, free_disk

# tools/build_cost.py holds these against real builds.
_LIBRARIES_BYTES = 1_400_000_000
_NNCF_COPIES = 4  # Of the float weights that it is given.
_NNCF_4BIT_COPIES = 10
_TRAINING_BYTES = 17  # A weight, its gradient, Adam's two moments and the mask.
_LOGIT_COPIES = 6  # While the head's sensitivity is measured.
_MASK_BYTES = 24  # For each weight of the matrix that is being ranked.
_ADMM_BYTES = 14  # The scaled matrix, the estimate, the dual and two masks.


@dataclass(frozen=True)
class Estimate:
    memory: int
    disk: int


def require_room(model: HollowModel, jobs: Sequence[Job]) -> Estimate:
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
            f"This build needs about {format_bytes(needed.disk)} of disk in {folder}, and "
            f"{format_bytes(free)} "
            f"is free. Free some space, or use --out on another disk{cut_down}."
        )
    available = available_memory()
    if needed.memory > available:
        raise InputError(
            f"This build needs about {format_bytes(needed.memory)} of memory, and {format_bytes(available)} "
            f"is available. Free some, or {_what_would_fit(model, jobs, available)}."
        )
    return needed


def disk_needed(model: HollowModel, recipe: Recipe, layers: int) -> int:
    blocks = sum(block.size for block in model.blocks[:layers])
    needed = recipe.stored_bytes(blocks, model.embedding.size, model.ties_head) + 2 * _stream_bytes(
        model, recipe
    )
    if recipe.quantize and recipe.quantize.scheme == "keep":
        bits = model.source.declared_quantization().values.get("bits") or 16
        needed -= int(blocks * (2 - max(4, bits) / 8 * 1.07))
    if recipe.distill and not model.source.synthetic:
        needed += blocks * (
            4 + 2 * 12
        )  # The pruned model, and a checkpoint of the training while it is replaced.
    return needed


def memory_needed(model: HollowModel, recipe: Recipe, *, synthetic: bool = False) -> int:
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
        stages.append(_TRAINING_BYTES * block + 4 * (model.head.size + _LOGIT_COPIES * logits))
    if recipe.distill and on_cpu:
        activations = recipe.calibration.length * sum(
            slot.inputs + slot.outputs for slot in model.block_slots
        )
        stages.append((_TRAINING_BYTES + 4) * model.parameters + 4 * (activations + _LOGIT_COPIES * logits))
    if recipe.quantize and recipe.quantize.is_4bit:
        stages.append(5 * block + 4 * _NNCF_4BIT_COPIES * largest)
    if recipe.quantize and recipe.quantize.has_int8_inputs:
        stages.append(4 * model.head.size + 4 * max(_NNCF_COPIES * model.head.size, _LOGIT_COPIES * logits))
        stages.append(5 * block + 4 * _NNCF_COPIES * max(largest, min(block, NNCF_BATCH_WEIGHTS)))
    if recipe.prune:
        method = recipe.prune.method
        hessian = 4 * max(slot.inputs for slot in slots) ** 2 if method in ("admm", "sparsegpt") else 0
        working = _MASK_BYTES + (_ADMM_BYTES if method == "admm" else 0)
        stages.append(4 * block + max(4 * hessian, 2 * hessian + working * largest))
    return _LIBRARIES_BYTES + _stream_bytes(model, recipe) + max(stages)


def _stream_bytes(model: HollowModel, recipe: Recipe) -> int:
    tokens = recipe.calibration.samples * recipe.calibration.length * (2 if recipe.recover else 1)
    return 4 * tokens * model.embedding.inputs if recipe.needs_text and not model.source.synthetic else 0


def _what_would_fit(model: HollowModel, jobs: Sequence[Job], available: int) -> str:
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

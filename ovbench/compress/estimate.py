"""Refuses a build that cannot fit, before it starts."""

from collections.abc import Sequence

from ovbench.compress.hollow import HollowModel
from ovbench.compress.plan import Job
from ovbench.console import format_bytes
from ovbench.errors import InputError
from ovbench.machine import available_memory, require_disk

_LIBRARIES_BYTES = 900_000_000
_NNCF_COPIES = 5  # Of the float weights that it is given, as measured.


def require_room(model: HollowModel, jobs: Sequence[Job]) -> None:
    require_disk(jobs[0].folder.parent, sum(disk_needed(model, job) for job in jobs), "This build")
    needed = max(memory_needed(model, job) for job in jobs)
    available = available_memory()
    if needed > available:
        raise InputError(
            f"This build needs about {format_bytes(needed)} of memory, and {format_bytes(available)} "
            "is available. "
            "Free some, lower calibration.samples or calibration.length, or use a smaller model."
        )


def disk_needed(model: HollowModel, job: Job) -> int:
    # A tied head gets weights of its own when its activations are int8.
    return sum(slot.size for slot in model.slots) if job.recipe.quantize else 4 * model.parameters


def memory_needed(model: HollowModel, job: Job) -> int:
    recipe = job.recipe
    block = max(model.blocks, key=lambda block: sum(slot.size for slot in block.slots))
    floats = max(model.head.size, sum(slot.size for slot in block.slots)) * (
        _NNCF_COPIES if recipe.quantize else 2
    )
    if recipe.prune and recipe.prune.method == "sparsegpt":
        floats += 4 * max(slot.inputs for slot in block.slots) ** 2
    if recipe.needs_text:
        floats += recipe.calibration.samples * recipe.calibration.length * model.embedding.inputs
    return _LIBRARIES_BYTES + 4 * floats

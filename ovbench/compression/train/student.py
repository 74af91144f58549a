"""The pruned float model that distillation starts from, kept beside the variant's draft meanwhile."""

import dataclasses
import functools

import numpy as np
import torch
from pydantic import ValidationError

from ovbench.compression.assemble.draft import Draft, DraftState
from ovbench.compression.train.distill import distill
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Slot
from ovbench.system.files import write_atomically


class Student:
    def __init__(self, final: Draft) -> None:
        job = final.job
        unquantized = job.recipe.model_copy(update={"quantize": None})
        self.final = final
        self.draft = Draft(
            dataclasses.replace(job, folder=job.folder.with_name(f"{job.name}.pruned"), recipe=unquantized)
        )
        self._marker = self.draft.folder / f"{self.draft.job.fingerprint}.json"

    def is_pruned(self) -> bool:
        """Whether an earlier build got that far."""
        try:
            return self.draft.go_on_from(DraftState.model_validate_json(self._marker.read_bytes()))
        except (OSError, ValidationError):
            return False

    def mark_pruned(self) -> None:
        write_atomically(self._marker, self.draft.state.model_dump_json())

    def train(self, model: MetaModel, teacher: MetaModel, tokens: np.ndarray) -> None:
        """Leaves `model` reading the trained matrices."""
        recipe = self.final.job.recipe
        assert recipe.distill
        model.replacements = {slot.name: functools.partial(self._pruned, slot) for slot in model.block_slots}
        checkpoint = self.draft.folder / "distillation.safetensors"
        trained, steps = distill(model, teacher, tokens, recipe.calibration, recipe.distill, checkpoint)
        model.replacements = {name: matrix.clone for name, matrix in trained.items()}
        self.final.notes.append(f"Distilled for {steps} steps of {recipe.calibration.length} tokens.")

    def _pruned(self, slot: Slot) -> torch.Tensor:
        expert = int(slot.name.split(".")[-2]) if slot.stack else 0
        offset = self.draft.state.layers[slot.in_graph].values.offset + 4 * expert * slot.size
        values = np.fromfile(self.draft.weights_path, np.float32, slot.size, offset=offset)
        return torch.from_numpy(values.reshape(slot.outputs, slot.inputs))

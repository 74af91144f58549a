"""A variant under construction, in a hidden folder until it has passed its audit."""

import dataclasses
import os
import shutil
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ovbench.artifacts.audit import audit_ir
from ovbench.artifacts.graphs import write_graphs
from ovbench.artifacts.ir import read_ir
from ovbench.artifacts.ir_writer import WeightsFile
from ovbench.artifacts.manifest import Manifest
from ovbench.artifacts.variant import GRAPHS_FOLDER, MODEL_XML, SWEEP_MARK, own_files_of
from ovbench.compression.assemble.conformance import require_conformance
from ovbench.compression.assemble.experts import stacked
from ovbench.compression.assemble.layers import WrittenLayer, write_layer
from ovbench.compression.assemble.skeleton import assemble
from ovbench.compression.plan import Job
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Block, Slot
from ovbench.system.checksums import checksums_of_ir
from ovbench.system.console import say
from ovbench.system.machine import package_versions
from ovbench.system.model_files import description_checksums
from ovbench.system.ownership import draft_of, publish


class DraftState(BaseModel):
    layers: dict[str, WrittenLayer] = {}
    activation_errors: dict[str, float] = {}
    written_bytes: int = 0


class Draft:
    """Made only while the variant's lock is held."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = draft_of(job.folder)
        self.notes: list[str] = []
        self.state = DraftState()
        self._experts: dict[str, dict[Slot, tuple[Encoded, np.ndarray | None]]] = {}
        self._xml = self.folder / MODEL_XML
        self.weights_path = self._xml.with_suffix(".bin")
        self._weights = WeightsFile(self.weights_path, writable=True)

    def start_empty(self) -> None:
        self.discard()
        self.folder.mkdir()
        self.state = DraftState()

    def go_on_from(self, state: DraftState) -> bool:
        """False when the weights of that state are no longer there."""
        if not self.weights_path.is_file() or self.weights_path.stat().st_size < state.written_bytes:
            return False
        os.truncate(self.weights_path, state.written_bytes)
        self.state = state
        return True

    def add(self, slot: Slot, encoded: Encoded) -> None:
        if slot.stack:
            self._experts.setdefault(slot.stack, {})[slot] = (encoded, slot.bias_array())
        else:
            self._note(slot.name, write_layer(encoded, slot.bias_array(), self._weights))

    def write_experts(self, block: Block) -> None:
        """Once all its layers are added."""
        for name in list(self._experts):
            added = self._experts.pop(name)
            matrices, biases = zip(*(added[slot] for slot in block.slots if slot.stack == name), strict=True)
            bias = None if biases[0] is None else np.stack(biases)
            self._note(name, write_layer(stacked(name, matrices), bias, self._weights))

    def share(self, slot: Slot, owner: Slot) -> None:
        bias = slot.bias_array()
        stored_bias = None if bias is None else self._weights.append(bias)
        self._note(slot.name, dataclasses.replace(self.state.layers[owner.name], bias=stored_bias))

    def finish(self, model: MetaModel, skeleton: Path, *, pruned_here: bool) -> None:
        layers = self.state.layers
        assemble(skeleton, model.stand_ins, layers).write(self._xml, self._weights)
        ir = read_ir(self._xml)
        write_graphs(
            ir,
            self.folder / GRAPHS_FOLDER,
            model.source.config["model_type"],
            own_weights=True,
            convolutions=any(layer.quantizer for layer in layers.values()),
        )
        model.write_description(self.folder)
        audit = audit_ir(ir)
        linears = {slot.in_graph for slot in (*model.block_slots, model.head)}
        require_conformance(self.job, ir, audit, linears, pruned_here=pruned_here)
        manifest = Manifest(
            model=self.job.folder.absolute().parent.name,
            variant=self.job.name,
            fingerprint=self.job.fingerprint,
            recipe=self.job.recipe.settings(),
            source=self.job.source,
            calibration=self.job.text,
            versions=package_versions(),
            notes=self.notes,
            activation_errors=self.state.activation_errors,
            audit=audit,
            checksums=checksums_of_ir(self.folder),
            files=sorted(path.name for path in self.folder.iterdir()),
            copies=description_checksums(self.folder),
        )
        manifest.save(self.folder)
        if self.job.for_sweep:
            (self.folder / SWEEP_MARK).touch()
        publish(self.folder, self.job.folder, own_files_of(self.job.folder))
        say(f"Wrote {self.job.folder}.")

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _note(self, name: str, layer: WrittenLayer) -> None:
        self.state.layers[name] = layer
        self.state.written_bytes = self.weights_path.stat().st_size

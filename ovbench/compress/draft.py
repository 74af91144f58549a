"""A variant under construction, in a hidden folder until it has passed its audit."""

import shutil
from pathlib import Path

from ovbench.compress.conformance import require_conformance
from ovbench.compress.encoded import Encoded
from ovbench.compress.hollow import HollowModel, Slot
from ovbench.compress.plan import Job
from ovbench.compress.skeleton import WrittenLayer, assemble
from ovbench.files import draft_of, publish
from ovbench.machine import package_versions
from ovbench.runtime.audit import audit_ir
from ovbench.runtime.graphs import write_graphs
from ovbench.runtime.ir import read_ir
from ovbench.runtime.ir_writer import WeightsFile
from ovbench.runtime.manifest import Manifest
from ovbench.runtime.variant import GRAPHS_FOLDER, MODEL_XML
from ovbench.sources.source import copy_model_files


class Draft:
    """Made only while the variant's lock is held."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: list[str] = []
        self.activation_errors: dict[str, float] = {}
        self._folder = draft_of(job.folder)
        self.discard()
        self._folder.mkdir()
        self._xml = self._folder / MODEL_XML
        self._weights = WeightsFile(self._xml.with_suffix(".bin"), writable=True)
        self._layers: dict[Slot, WrittenLayer] = {}

    def add(self, slot: Slot, encoded: Encoded) -> None:
        self._layers[slot] = WrittenLayer(
            self._weights.append(encoded.values), encoded.scale, encoded.quantizer, slot.bias_array()
        )

    def share(self, slot: Slot, owner: Slot) -> None:
        shared = self._layers[owner]
        self._layers[slot] = WrittenLayer(shared.stored, shared.scale, None, slot.bias_array())

    def finish(self, model: HollowModel, skeleton: Path, *, pruned_here: bool) -> Manifest:
        assemble(skeleton, self._layers).write(self._xml, self._weights)
        ir = read_ir(self._xml)
        write_graphs(
            ir,
            self._folder / GRAPHS_FOLDER,
            model.source.config["model_type"],
            own_weights=True,
            convolutions=self.job.recipe.quantize is not None,
        )
        copy_model_files(model.source.folder, self._folder)
        audit = audit_ir(ir)
        require_conformance(
            self.job,
            ir,
            audit,
            {slot.name for slot in (*model.block_slots, model.head)},
            pruned_here=pruned_here,
        )
        manifest = Manifest(
            model=self.job.folder.absolute().parent.name,
            variant=self.job.name,
            fingerprint=self.job.fingerprint,
            recipe=self.job.recipe.settings(),
            source=self.job.source,
            calibration=self.job.text,
            versions=package_versions(),
            notes=self.notes,
            activation_errors=self.activation_errors,
            audit=audit,
        )
        manifest.save(self._folder)
        publish(self._folder, self.job.folder)
        return manifest

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

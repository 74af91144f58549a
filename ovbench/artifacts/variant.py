"""A folder of OpenVINO IR: one that ovbench built, or one exported elsewhere."""

import contextlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ovbench.artifacts.ir import IR, read_ir
from ovbench.artifacts.manifest import MANIFEST_FILE, Audit, Manifest, read_manifest
from ovbench.models.sizes import shape_of
from ovbench.results.schema import Subject
from ovbench.system.checksums import checksum, first_changed
from ovbench.system.child import call_in_child
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.files import hash_files, hash_json, read_json_object, stamp_of
from ovbench.system.machine import Machine
from ovbench.system.model_files import description_files, description_hash
from ovbench.system.ownership import IsOwn, staged_folder

MODEL_XML = "openvino_model.xml"
GRAPHS_FOLDER = "graphs"
SWEEP_MARK = ".built-by-sweep"  # In a variant that only a sweep has asked for, and that it may delete.
_GRAPH_FILE = re.compile(
    r"(stored|stateful|prefill|weights)(-convolution)?\.(xml|bin)|packed\.index|\..*\.lock"
)
_DEFAULT_SPARSE_RATES = (0.6, 0.4)  # The second is for variants with half zeros.


@dataclass
class Variant:
    folder: Path
    ir: IR
    manifest: Manifest | None
    stamp: object  # Of its files, when it was opened.

    @classmethod
    def open(cls, folder: Path) -> "Variant":
        if not (folder / MODEL_XML).is_file():
            names = ", ".join(path.name for path in variant_folders(folder))
            remedy = f"Name one of its variants: {names}." if names else "`ovbench list` shows the variants."
            raise InputError(f"{folder} is not a variant: it has no {MODEL_XML}. {remedy}")
        ir = read_ir(folder / MODEL_XML)
        if "input_ids" not in {port.name for port in ir.inputs} or not ir.cache:
            raise InputError(
                f"{ir.xml} is not a causal language model with a KV cache. "
                "Export it with `optimum-cli export openvino --task text-generation-with-past`."
            )
        return cls(folder, ir, read_manifest(folder), stamp_of(ir.xml, ir.bin))

    def verify(self) -> None:
        if changed := first_changed(self.folder, self.manifest.checksums if self.manifest else {}):
            raise InputError(
                f"{changed} has changed since it was built: its checksum differs. "
                "Restore it, or rebuild it with --force."
            )

    def require_unchanged(self) -> None:
        """Other programs heed no lock."""
        if stamp_of(self.ir.xml, self.ir.bin) != self.stamp:
            raise OvbenchError(f"The weights in {self.folder} changed during the run. Run it again.")

    @property
    def name(self) -> str:
        return self._absolute.name

    @property
    def model(self) -> str:
        if self.manifest:
            return self.manifest.model
        parent = self._absolute.parent
        is_model_folder = any(parent.glob(f"[!.]*/{MANIFEST_FILE}"))
        return (None if is_model_folder else self._name_in_config()) or parent.name

    @property
    def synthetic(self) -> bool:
        return bool(self.manifest and self.manifest.source.synthetic)

    @property
    def vocabulary(self) -> int | None:
        return next(
            (layer.shape[0] for layer in self.audit.layers if layer.is_head), self.config.get("vocab_size")
        )

    @property
    def runtime(self) -> dict[str, Any]:
        """That section of its recipe."""
        return self.manifest.recipe.get("runtime", {}) if self.manifest else {}

    @property
    def sparse_decompression_rate(self) -> float | None:
        by_default = next((rate for rate in _DEFAULT_SPARSE_RATES if self.audit.sparsity >= rate), None)
        return self.runtime.get("sparse_decompression_rate", by_default)

    def cautions(self, machine: Machine) -> list[str]:
        notes = ["Its cache inputs are bf16, and were given as f32."] * self.ir.has_bf16_cache_inputs
        if machine.int8_can_saturate and any(layer.can_saturate for layer in self.audit.layers):
            notes.append(
                "Its full-range int8 weights can saturate on this CPU, which has no VNNI. "
                "Check its perplexity."
            )
        return notes

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        return read_json_object(path) if path.exists() else {}

    @cached_property
    def fingerprint(self) -> str:
        """For a foreign folder, a hash that a shell script can repeat."""
        return self.manifest.fingerprint if self.manifest else hash_files(self.ir.xml, self.ir.bin)

    @cached_property
    def audit(self) -> Audit:
        return self.manifest.audit if self.manifest else self.audit_afresh()

    def audit_afresh(self) -> Audit:
        return call_in_child(_audit, self.ir)

    def subject(self) -> Subject:
        return Subject(
            path=str(self._absolute),
            fingerprint=self.fingerprint,
            checksum=checksum(self.ir.bin),
            source=self.manifest.source.sha256 if self.manifest and not self.synthetic else None,
            shape=shape_of(self.config),
            description=description_hash(self.folder),
            synthetic=self.synthetic,
            stand_in_for=self.manifest.source.stand_in_for if self.manifest else None,
            weight_bytes=self.audit.weight_bytes,
            weight_bits=self.audit.weight_bits,
            sparsity=self.audit.sparsity,
            int8_activation_share=self.audit.int8_activation_share,
        )

    def graph(self, name: str, int8_form: str, cache: Path) -> IR:
        """The `stored` or `stateful` graph. A folder without its own gets them in `cache`."""
        if (name == "stored" and not self.ir.has_bf16_cache_inputs) or (
            name == "stateful" and self.ir.stateful
        ):
            return self.ir
        file, cached = graph_file(name, int8_form), cache / self.cache_name
        for folder in (self.folder / GRAPHS_FOLDER, cached):
            if (folder / file).exists() and (folder / file).with_suffix(".bin").exists():
                return read_ir(folder / file)
        with staged_folder(cached, is_graph_file) as draft:
            call_in_child(
                _derive_graphs, self.ir, draft, self.config.get("model_type", ""), self.has_convolution_form
            )
        return read_ir(cached / file)

    @property
    def cache_name(self) -> str:
        return hash_json([str(self.folder.resolve()), checksum(self.ir.xml), checksum(self.ir.bin)])[:16]

    @property
    def has_convolution_form(self) -> bool:
        """Graphs from elsewhere run as they are."""
        return bool(self.manifest and self.audit.int8_activation_share)

    def _name_in_config(self) -> str | None:
        """As a source of that name would have it. Exporters also leave paths there that name no model."""
        path = str(self.config.get("_name_or_path") or "").replace("\\", "/").rstrip("/")
        cached = re.search(r"models--[^/]*--([^/]+)/snapshots/", path)
        name = (cached[1] if cached else path.rpartition("/")[2]).lower()
        is_itself = f"/{path}".endswith(f"/{self._absolute.parent.name}/{self.name}")
        return None if is_itself or re.fullmatch(r"\.*|tmp\w{8}", name) else name

    @property
    def _absolute(self) -> Path:
        return Path(os.path.normpath(self.folder.absolute()))


def graph_file(name: str, int8_form: str) -> str:
    return f"{name}.xml" if int8_form == "matmul" else f"{name}-{int8_form}.xml"


def is_variant(folder: Path) -> bool:
    return (folder / MODEL_XML).exists() or (folder / MANIFEST_FILE).exists()


def variant_folders(model_folder: Path) -> list[Path]:
    """Hidden folders are builds in progress."""
    return sorted(path for path in model_folder.glob("[!.]*") if is_variant(path))


def is_graph_file(name: str) -> bool:
    """Among derived graphs, whether ovbench writes a file of this name."""
    return bool(_GRAPH_FILE.fullmatch(Path(name).name))


def own_files_of(folder: Path) -> IsOwn:
    """Which files in a variant's folder ovbench wrote. A folder made elsewhere has none."""
    manifest = None
    with contextlib.suppress(InputError):
        manifest = read_manifest(folder)
    listed = {MODEL_XML, MODEL_XML.replace(".xml", ".bin"), MANIFEST_FILE, SWEEP_MARK, "config.json"}
    listed |= set(manifest.files if manifest and manifest.files else description_files(folder))
    copies, is_built_here = (manifest and manifest.copies) or {}, (folder / MANIFEST_FILE).exists()

    def is_own(name: str) -> bool:
        if name in copies:
            return checksum(folder / name) == copies[name]
        is_derived = name.startswith(f"{GRAPHS_FOLDER}/") and is_graph_file(name)
        return is_built_here and (name in listed or is_derived)

    return is_own


def _audit(ir: IR) -> Audit:
    from ovbench.artifacts.audit import audit_ir

    return audit_ir(ir)


def _derive_graphs(ir: IR, folder: Path, model_type: str, convolutions: bool) -> None:
    from ovbench.artifacts.graphs import write_graphs

    write_graphs(ir, folder, model_type, own_weights=False, convolutions=convolutions)

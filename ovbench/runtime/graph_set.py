"""A variant with a kernel: the graphs to load, and the library that they need."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ovbench.errors import InputError
from ovbench.kernels.build import KernelUnavailable, kernel_library
from ovbench.models.sizes import packing_saves
from ovbench.runtime.ir import IR, read_ir
from ovbench.runtime.variant import GRAPHS_FOLDER, Variant, graph_file
from ovbench.system.checksums import checksums_of_ir, first_changed
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.files import folder_lock, read_json_object, staged_folder, write_atomically
from ovbench.system.machine import require_disk, this_machine

_GRAPHS = ("stored", "stateful", "prefill")
_INDEX_FILE = "packed.index"
_PACKING_VERSION = 1  # Raise it with the format or the rewrite, and old folders are packed again.
LEAST_ZEROS = 0.4  # Below this, a packed layer is no smaller than the dense one.


class _Index(BaseModel):
    version: int
    fingerprint: str
    operations: dict[str, list[str]]
    checksums: dict[str, str] = {}


@dataclass(frozen=True)
class SparseKernel:
    library: Path
    path: str  # The instruction set that runs.
    folder: Path
    operations: dict[str, list[str]]  # The layers of each sparse operation.


@dataclass(frozen=True)
class GraphSet:
    variant: Variant
    int8_form: str
    cache: Path  # For derived graphs that the variant's folder cannot take.
    sparse: SparseKernel | None

    @classmethod
    def open(cls, variant: Variant, kernel: str, int8_form: str | None, cache: Path) -> "GraphSet":
        """Compiles and packs at first use. Raises KernelUnavailable when the kernel has no way to run."""
        sparse = _sparse_kernel(variant, cache) if kernel == "sparse" else None
        swapped = {name for layers in sparse.operations.values() for name in layers} if sparse else set()
        left = [layer for layer in variant.audit.layers if layer.name not in swapped]
        has_choice = variant.has_convolution_form and any(layer.int8_activations for layer in left)
        by_default = "convolution" if this_machine().has_avx2_only else "matmul"
        return cls(variant, (int8_form or by_default) if has_choice else "matmul", cache, sparse)

    @property
    def library(self) -> Path | None:
        return self.sparse.library if self.sparse else None

    def graph(self, name: str) -> IR:
        """`stored`, `stateful` or `prefill`."""
        form = "matmul" if name == "stored" else self.int8_form
        if self.sparse:
            return read_ir(self.sparse.folder / graph_file(name, form))
        return self.variant.graph(name, form, self.cache)

    def linear_bytes(self, graph: IR) -> int:
        """What a pass reads of the linear layers."""
        layers = self.variant.audit.layers
        packed = (graph.constants.get(f"{layer.name}/packed") for layer in layers)
        return sum(own.size if own else layer.weight_bytes for own, layer in zip(packed, layers, strict=True))

    def notes(self) -> list[str]:
        if not self.sparse:
            return self.variant.cautions(this_machine())
        sizes = {layer.name: layer.parameters for layer in self.variant.audit.layers}
        swapped = sum(sizes[name] for layers in self.sparse.operations.values() for name in layers)
        return [
            f"The sparse kernel's {self.sparse.path} path ran {swapped / sum(sizes.values()):.0%} of the "
            "linear weights, and OpenVINO the rest."
        ]


def has_sparse_int8_layers(variant: Variant) -> bool:
    return any(
        layer.weight_type in ("i8", "u8") and layer.zeros >= LEAST_ZEROS * layer.parameters
        for layer in variant.audit.layers
    )


def _sparse_kernel(variant: Variant, cache: Path) -> SparseKernel:
    if not has_sparse_int8_layers(variant):
        raise KernelUnavailable(
            f"The sparse kernel needs int8 layers with at least {LEAST_ZEROS:.0%} zeros, "
            "and this variant has none. Use --kernel stock, or a recipe such as w8a8-sparse70."
        )
    library = kernel_library()
    path = _running_path(library, os.environ.get("OVBENCH_SPARSE_PATH"))
    folder = variant.folder / GRAPHS_FOLDER / "sparse"
    index = _read_index(folder, variant)
    if not index:
        if not (variant.manifest and os.access(variant.folder, os.W_OK)):
            folder = cache / f"{variant.cache_name}-sparse"
        with folder_lock(folder.with_name(f"{folder.name}-packing")):
            index = _read_index(folder, variant) or _pack(variant, folder, cache, library)
    if not index.operations:
        raise KernelUnavailable(
            "The sparse kernel would make none of its layers faster: their zeros are too scattered, or their "
            "weights are no int8 with a scale for each row. Prune further, or in the windowed pattern."
        )
    return SparseKernel(library, path, folder, index.operations)


def _read_index(folder: Path, variant: Variant) -> _Index | None:
    try:
        index = _Index.model_validate(read_json_object(folder / _INDEX_FILE))
        for name in _GRAPHS if index.operations else ():
            read_ir(folder / f"{name}.xml")
    except (InputError, ValidationError, OSError):
        return None
    if changed := first_changed(folder, index.checksums):
        warn(f"{changed} has changed since it was packed, so it is packed again.")
        return None
    return index if (index.version, index.fingerprint) == (_PACKING_VERSION, variant.fingerprint) else None


def _pack(variant: Variant, folder: Path, cache: Path, library: Path) -> _Index:
    saved = sum(packing_saves(layer.parameters, layer.zeros) for layer in variant.audit.layers)
    require_disk(folder, variant.audit.weight_bytes - saved, "Packing for the sparse kernel")
    graphs = {name: variant.graph(name, "matmul", cache) for name in _GRAPHS}
    with staged_folder(folder) as draft:
        operations = call_in_child(_pack_graphs, graphs, draft, library, variant.has_convolution_form)
        index = _Index(
            version=_PACKING_VERSION,
            fingerprint=variant.fingerprint,
            operations=operations,
            checksums=checksums_of_ir(draft),
        )
        write_atomically(draft / _INDEX_FILE, index.model_dump_json())
    return index


def _pack_graphs(
    graphs: dict[str, IR], folder: Path, library: Path, convolutions: bool
) -> dict[str, list[str]]:
    from ovbench.runtime.packing import pack_graphs

    return pack_graphs(graphs, folder, library, convolutions=convolutions)


@functools.cache
def _running_path(library: Path, _forced: str | None) -> str:
    return call_in_child(_ask_library, library)


def _ask_library(library: Path) -> str:
    from ovbench.kernels.extension import Extension

    return Extension(library).path

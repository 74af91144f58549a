"""A variant's graphs for ovbench's kernel: where they lie, and when they are packed again."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from ovbench.artifacts.ir import IR, read_ir
from ovbench.artifacts.manifest import Packing
from ovbench.artifacts.variant import GRAPHS_FOLDER, Variant, is_graph_file
from ovbench.models.sizes import packing_saves
from ovbench.system.checksums import checksum, checksums_of_ir, first_changed
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.errors import InputError
from ovbench.system.files import folder_lock, read_json_object, write_atomically
from ovbench.system.machine import require_disk
from ovbench.system.ownership import staged_folder

_GRAPHS = ("stored", "stateful")
_INDEX_FILE = "packed.index"
_VERSION = 3  # Version 1 has only windowed layers, and 2 no int5. Both still run.


class _Index(Packing):
    version: int
    fingerprint: str
    weights: str | None = None  # The checksum of what was packed.
    checksums: dict[str, str] = Field(default_factory=dict)


def open_packed(variant: Variant, kernel: str, library: Path, cache: Path) -> tuple[Path, Packing]:
    """Packs at first use."""
    folder = variant.folder / GRAPHS_FOLDER / kernel
    if index := _read_index(folder, variant):
        return folder, index
    if not (variant.manifest and os.access(variant.folder, os.W_OK)):
        folder = cache / f"{variant.cache_name}-{kernel}"
    with folder_lock(folder.with_name(f"{folder.name}-packing")):
        return folder, _read_index(folder, variant) or _pack(
            variant, kernel == "sparse", folder, cache, library
        )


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
    is_of_it = index.fingerprint == variant.fingerprint and index.weights in (None, checksum(variant.ir.bin))
    return index if index.version <= _VERSION and is_of_it else None


def _pack(variant: Variant, skips_zeros: bool, folder: Path, cache: Path, library: Path) -> _Index:
    int8 = [layer for layer in variant.audit.layers if layer.weight_type in ("i8", "u8")]
    saved = skips_zeros * sum(packing_saves(layer.parameters, layer.zeros) for layer in int8)
    require_disk(folder, variant.audit.weight_bytes - saved, "Packing for ovbench's kernel")
    graphs = {name: variant.graph(name, "matmul", cache) for name in _GRAPHS}
    with staged_folder(folder, is_graph_file) as draft:
        packing = call_in_child(
            _pack_graphs, graphs, draft, library, skips_zeros, variant.has_convolution_form
        )
        index = _Index(
            version=_VERSION,
            fingerprint=variant.fingerprint,
            weights=checksum(variant.ir.bin),
            checksums=checksums_of_ir(draft),
            **packing,
        )
        write_atomically(draft / _INDEX_FILE, index.model_dump_json())
    return index


def _pack_graphs(
    graphs: dict[str, IR], folder: Path, library: Path, skips_zeros: bool, convolutions: bool
) -> dict[str, Any]:
    from ovbench.artifacts.packing import pack_graphs

    return pack_graphs(
        graphs, folder, library, skips_zeros=skips_zeros, convolutions=convolutions
    ).model_dump()

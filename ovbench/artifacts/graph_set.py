"""A variant with a kernel: the graphs to load, and the library that they need."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts.ir import IR, read_ir
from ovbench.artifacts.kernels.build import KernelUnavailable, kernel_library
from ovbench.artifacts.manifest import Packing
from ovbench.artifacts.packed_folder import open_packed
from ovbench.artifacts.variant import Variant, graph_file
from ovbench.models.attention import caps_attention
from ovbench.results.schema import Note
from ovbench.system.checksums import checksum
from ovbench.system.child import call_in_child
from ovbench.system.files import hash_json
from ovbench.system.machine import this_machine

KERNELS = ("stock", "packed", "sparse")
LEAST_ZEROS = 0.4  # Below this, a windowed layer is no smaller than the dense one.
NEEDS = {
    "packed": "The packed kernel needs int4 or int8 weights. Use --kernel stock, or a recipe such as w4a8.",
    "sparse": f"The sparse kernel needs int4 or int8 layers with at least {LEAST_ZEROS:.0%} zeros. "
    "Use --kernel packed or stock, or a recipe such as w4a8-2of4.",
}
_NO_FORMAT = {
    "packed": "The packed kernel has no format for its layers: their groups must be multiples of 32 inputs, "
    "with whole zero points. Use --kernel stock, or --set quantize.group_size=64.",
    "sparse": "The sparse kernel can skip none of its zeros. It takes 4-bit weights in 2:4, and int8 ones "
    "with a scale for each row whose zeros are many or windowed. Use --kernel packed, or prune otherwise.",
}
_INT8, _INT4 = ("i8", "u8"), ("i4", "u4")
_can_be_paged: dict[str, bool] = {}


@dataclass(frozen=True)
class OurKernel:
    name: str
    library: Path
    path: str  # The instruction set that runs.
    folder: Path
    packing: Packing


@dataclass(frozen=True)
class GraphSet:
    variant: Variant
    int8_form: str
    cache: Path  # For derived graphs that the variant's folder cannot take.
    our_kernel: OurKernel | None

    @classmethod
    def open(cls, variant: Variant, kernel: str, int8_form: str | None, cache: Path) -> "GraphSet":
        """Compiles and packs at first use. Raises KernelUnavailable when the kernel has no way to run."""
        our_kernel = None if kernel == "stock" else _open_kernel(variant, kernel, cache)
        swapped = (
            {name for layers in our_kernel.packing.operations.values() for name in layers}
            if our_kernel
            else set()
        )
        left = [layer for layer in variant.audit.layers if layer.name not in swapped]
        has_choice = variant.has_convolution_form and any(layer.int8_activations for layer in left)
        by_default = "convolution" if this_machine().has_avx2_only else "matmul"
        return cls(variant, (int8_form or by_default) if has_choice else "matmul", cache, our_kernel)

    @property
    def library(self) -> Path | None:
        return self.our_kernel.library if self.our_kernel else None

    @property
    def kernel_path(self) -> str | None:
        return self.our_kernel.path if self.our_kernel else None

    @functools.cached_property
    def is_paged(self) -> bool:
        """Whether it is deployed with paged attention. Otherwise only the stateful graph is right."""
        variant, graph = self.variant, self.graph("stateful")
        if caps_attention(variant.config):
            return False
        # What ovbench builds of one model has the same attention.
        key = hash_json(
            [variant.config, variant.manifest.versions if variant.manifest else checksum(graph.xml)]
        )
        if key not in _can_be_paged:
            _can_be_paged[key] = call_in_child(_try_paging, graph.xml, self.library)
        return _can_be_paged[key]

    @property
    def for_paging(self) -> tuple[Path, Path | None, dict[str, Any]]:
        """What a PagedModel is made of."""
        return self.graph("stateful").xml, self.library, self.variant.config

    def graph(self, name: str) -> IR:
        """`stored` or `stateful`."""
        form = "matmul" if name == "stored" else self.int8_form
        if self.our_kernel:
            return read_ir(self.our_kernel.folder / graph_file(name, form))
        return self.variant.graph(name, form, self.cache)

    def linear_bytes(self, graph: IR, tokens: int = 1, precision: str = "f32") -> int:
        """What a pass of so many tokens reads of the linear layers."""
        layers = self.variant.audit.layers
        # To compute in 16 bits, OpenVINO makes a 16-bit copy of f32 weights, and reads only that.
        sizes = (
            layer.weight_bytes / (2 if layer.weight_type == "f32" != precision else 1) for layer in layers
        )
        packed = (graph.constants.get(f"{layer.name}/packed") for layer in layers)
        return self.variant.audit.uncompressed_bytes + sum(
            round((packing.size if packing else size) * layer.share_read(tokens))
            for packing, size, layer in zip(packed, sizes, layers, strict=True)
        )

    def notes(self) -> list[Note]:
        if not self.our_kernel:
            return [Note(text=text) for text in self.variant.cautions(this_machine())]
        sizes = {layer.name: layer.parameters for layer in self.variant.audit.layers}
        packing, total = self.our_kernel.packing, sum(sizes.values())
        swapped = sum(sizes[name] for layers in packing.operations.values() for name in layers)
        formats = packing.formats or {"windowed": swapped}
        shares = " and ".join(f"{weights / total:.0%} as {name}" for name, weights in formats.items())
        rest = "" if swapped == total else f" OpenVINO ran the other {1 - swapped / total:.0%}."
        older = "" if packing.formats else f" Delete {self.our_kernel.folder} to pack those too."
        ran = f"Of the linear weights, the kernel's {self.our_kernel.path} path ran {shares}."
        return [Note(text=f"{ran}{rest}{older}", kind="method")]


def usual_kernel(variant: Variant) -> str | None:
    """The one that runs it beside OpenVINO's, unasked."""
    return variant.runtime.get("kernel") or ("sparse" if _has_layers(variant, _INT8, LEAST_ZEROS) else None)


def suits(variant: Variant, kernel: str) -> bool:
    return kernel == "stock" or _has_layers(variant, _INT8 + _INT4, LEAST_ZEROS * (kernel == "sparse"))


def _has_layers(variant: Variant, types: tuple[str, ...], least_zeros: float) -> bool:
    return any(
        layer.weight_type in types and not layer.is_head and layer.zeros >= least_zeros * layer.parameters
        for layer in variant.audit.layers
    )


def _open_kernel(variant: Variant, kernel: str, cache: Path) -> OurKernel:
    if not suits(variant, kernel):
        raise KernelUnavailable(NEEDS[kernel])
    library = kernel_library()
    path = _running_path(library, os.environ.get("OVBENCH_SPARSE_PATH"))
    folder, packing = open_packed(variant, kernel, library, cache)
    heads = [[layer.name] for layer in variant.audit.layers if layer.is_head]
    if all(layers in heads for layers in packing.operations.values()):
        raise KernelUnavailable(_NO_FORMAT[kernel])
    return OurKernel(kernel, library, path, folder, packing)


@functools.cache
def _running_path(library: Path, _forced: str | None) -> str:
    return call_in_child(_ask_library, library)


def _try_paging(xml: Path, library: Path | None) -> bool:
    from ovbench.artifacts.paged import can_be_paged

    return can_be_paged(xml, library)


def _ask_library(library: Path) -> str:
    from ovbench.artifacts.kernels.extension import Extension

    return Extension(library).path

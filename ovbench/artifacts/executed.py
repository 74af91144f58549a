"""What OpenVINO really ran, from the XML of its execution graph."""

import math
from collections import Counter
from xml.etree import ElementTree

from ovbench.artifacts.graph_set import OurKernel
from ovbench.artifacts.manifest import Audit
from ovbench.results.schema import Executed
from ovbench.system.machine import Machine

SPARSE_RATE = "CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE"
LINEAR_NODES = ("FullyConnected", "MatMul", "Convolution", "LLMMLP", "QKVProjection", "GatherMatmul")


def read_executed(graph_xml: str, audit: Audit, states: int, our_kernel: OurKernel | None = None) -> Executed:
    root = ElementTree.fromstring(graph_xml)
    nodes = {layer.attrib["id"]: layer for layer in root.iterfind("layers/layer")}
    unmatched = {layer.name: layer.parameters for layer in audit.layers}
    total = sum(unmatched.values())
    by_kernel: Counter[str] = Counter()
    int8 = 0
    for node in nodes.values():
        if our_kernel and (layers := our_kernel.packing.layers_of(node.attrib["name"])):
            int8 += sum(unmatched.pop(name) for name in layers)
            by_kernel[f"ovbench_{our_kernel.name}_{our_kernel.path}"] = int8
    linear = [node for node in nodes.values() if node.attrib["type"] in LINEAR_NODES]
    named = [sum(unmatched.pop(name, 0) for name in _original_names(node)) for node in linear]
    for node, weights in zip(linear, named, strict=True):
        weights = weights or _claim_by_size(node, unmatched)
        by_kernel[node.findall("data")[0].attrib["primitiveType"]] += weights
        # `runtimePrecision` also says i8 for a float kernel that only reads int8 weights.
        int8 += weights if node.findall("input/port")[0].get("precision") in ("U8", "I8") else 0
    precisions = (node.findall("input/port")[1].get("precision", "") for node in linear)
    weight_types = {name.lower().replace("fp", "f") for name in precisions}
    swapped = (
        {name for layers in our_kernel.packing.operations.values() for name in layers}
        if our_kernel
        else set()
    )
    weight_types |= {layer.weight_type for layer in audit.layers if layer.name in swapped}
    by_kernel["unidentified"] = sum(unmatched.values())
    # A fusion, such as that of Q, K and V in bf16, can hide layers. Those without a quantizer add nothing.
    is_known = not any(layer.int8_activations for layer in audit.layers if layer.name in unmatched)
    edges = (
        (nodes[edge.attrib["from-layer"]], nodes[edge.attrib["to-layer"]])
        for edge in root.iterfind("edges/edge")
    )
    fused_states = {
        source.attrib["id"]
        for source, reader in edges
        if source.attrib["type"] == "MemoryInput" and reader.attrib["type"] == "ScaledDotProductAttention"
    }
    return Executed(
        linear_kernels={kernel: weights / total for kernel, weights in by_kernel.items() if weights},
        weight_types=sorted(weight_types),
        kernel_path=our_kernel.path if our_kernel else None,
        int8_share=int8 / total if is_known else None,
        fused_attention=len(fused_states) == states if states else None,
    )


def _original_names(node: ElementTree.Element) -> list[str]:
    return [node.attrib["name"], *node.findall("data")[0].attrib["originalLayersNames"].split(",")]


def _claim_by_size(node: ElementTree.Element, unmatched: dict[str, int]) -> int:
    """Some of OpenVINO's fusions lose the layer's name."""
    size = math.prod(int(dim.text or 0) for dim in node.findall("input/port")[1].iterfind("dim"))
    name = next((name for name, weights in unmatched.items() if weights == size), None)
    return unmatched.pop(name) if name else 0


def explain_sparse_decompression(executed: Executed, audit: Audit, rate: float, machine: Machine) -> str:
    """OpenVINO falls back silently, so only the kernel's name proves that it engaged."""
    share = sum(part for kernel, part in executed.linear_kernels.items() if "sparse" in kernel.lower())
    if share:
        return f"OpenVINO's sparse decompression ran on {share:.0%} of the linear weights."
    sparse_enough = [layer for layer in audit.layers if layer.zeros >= rate * layer.parameters]
    quantized = [layer for layer in sparse_enough if layer.int8_activations and layer.weight_type == "i8"]
    if not machine.has_amx:
        cause = "it needs AMX, which this CPU lacks"
    elif rate >= 1:
        cause = "no decompression rate is set (runtime.sparse_decompression_rate in the recipe)"
    elif not sparse_enough:
        cause = f"no layer has the {rate:.0%} zeros that the decompression rate asks for"
    elif not quantized:
        cause = "no sparse layer has int8 weights and int8 activations"
    elif all(size_out % 64 or size_in % 64 for size_out, size_in in (layer.shape for layer in quantized)):
        cause = "both sizes of a layer must be multiples of 64"
    else:
        cause = "the layers qualify, but OpenVINO chose other kernels (is ONEDNN_MAX_CPU_ISA set?)"
    return f"OpenVINO's sparse decompression did not engage: {cause}. Its dense kernels ran, zeros and all."

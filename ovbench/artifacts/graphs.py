"""The stateful graph, which keeps the KV cache inside the model. It shares the stored graph's weights."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.convolutions import use_convolutions
from ovbench.artifacts.ir import IR
from ovbench.artifacts.ir_writer import GraphWriter, NotInWeightsFile, WeightsFile
from ovbench.artifacts.linears import find_head
from ovbench.system.console import format_bytes, say
from ovbench.system.files import relative_path
from ovbench.system.machine import require_disk


def write_graphs(ir: IR, folder: Path, model_type: str, *, own_weights: bool, convolutions: bool) -> None:
    """Write stateful.xml, and its convolution form if asked, linked to the weights.

    The graphs need a few new small constants. They are appended to weights that ovbench owns. Other
    people's weights are searched for the same bytes, and copied only when those are not found.
    """
    folder.mkdir(exist_ok=True)
    try:
        _write_graphs(ir, folder, model_type, WeightsFile(ir.bin, writable=own_weights), convolutions)
    except NotInWeightsFile:
        size = ir.bin.stat().st_size
        require_disk(folder, size, f"Preparing {ir.xml.parent} for the generate workload")
        say(f"Copying the weights of {ir.xml.parent} ({format_bytes(size)}) for its derived graphs ...")
        copy = Path(shutil.copyfile(ir.bin, folder / "weights.bin"))
        _write_graphs(ir, folder, model_type, WeightsFile(copy, writable=True), convolutions)


def write_linked(writer: GraphWriter, xml: Path, weights: WeightsFile) -> None:
    writer.write(xml, weights)
    link = xml.with_suffix(".bin")
    link.unlink(missing_ok=True)
    link.symlink_to(relative_path(weights.path, xml.parent))


def keep_last_logits(model: ov.Model) -> None:
    """Give the head the last token alone, as generation loops do."""
    keep_logits_of(model, np.array([-1], np.int64), np.int64(1))


def keep_logits_of(model: ov.Model, tokens: np.ndarray | ov.Node, axis: np.int64) -> None:
    head = find_head(model)
    if head is None:
        return
    # Slicing above the head's own smoothing and quantizer leaves OpenVINO its int8 pattern.
    consumer = head
    while _prepares_input(consumer.input_value(0).get_node()):
        consumer = consumer.input_value(0).get_node()
    consumer.input(0).replace_source_output(ops.gather(consumer.input_value(0), tokens, axis).output(0))
    model.validate_nodes_and_infer_types()


def _prepares_input(node: ov.Node) -> bool:
    is_own = len(node.output(0).get_target_inputs()) == 1
    is_ours = node.get_friendly_name().endswith(("/smooth", "/reorder", "/channels_first"))
    return is_own and (is_ours or node.get_type_name() == "FakeQuantize")


def _write_graphs(ir: IR, folder: Path, model_type: str, weights: WeightsFile, convolutions: bool) -> None:
    weights.learn(ir)
    stateful = _open_with_f32_cache(ir)
    if ir.has_bf16_cache_inputs:
        write_linked(_open_with_f32_cache(ir), folder / "stored.xml", weights)
    if not ir.stateful:
        _hide_cache(stateful.model, ir, model_type)
    write_linked(stateful, folder / "stateful.xml", weights)
    if convolutions:
        use_convolutions(stateful, ir)
        write_linked(stateful, folder / "stateful-convolution.xml", weights)


def _open_with_f32_cache(ir: IR) -> GraphWriter:
    """On a CPU with bf16, optimum-intel converts the cache on its way in and out. NumPy has no such type."""
    writer = GraphWriter.open(ir)
    for port in ir.inputs:  # Not all parameters: stored weights stand in the graph as such.
        if port.element_type == "bf16":
            given = writer.model.input(port.name)
            given.get_node().set_element_type(ov.Type.f32)
            for reader in (target.get_node() for target in given.get_target_inputs()):
                if reader.get_type_name() == "Convert":  # It would hide the cache from paged attention.
                    for target in reader.output(0).get_target_inputs():
                        target.replace_source_output(given)
    for result in writer.model.get_results():
        narrowed = result.input_value(0)
        if narrowed.get_element_type() == ov.Type.bf16 and narrowed.get_node().get_type_name() == "Convert":
            wide = narrowed.get_node().input_value(0)
            wide.add_names(narrowed.get_names())
            result.input(0).replace_source_output(wide)
    writer.model.validate_nodes_and_infer_types()
    return writer


def _hide_cache(model: ov.Model, ir: IR, model_type: str) -> None:
    from optimum.exporters.openvino.stateful import patch_stateful_decoder, patch_stateful_hybrid_ssm

    if ir.cache[0].name.startswith("cache_params"):
        patch_stateful_hybrid_ssm(model)
    else:
        patch_stateful_decoder(SimpleNamespace(model_type=model_type), model)

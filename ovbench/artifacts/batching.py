"""A stateful graph as GenAI's continuous batching loads it, over the same weights file.

GenAI turns it into paged attention, where the tokens of all requests lie along the first axis.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.convolutions import convolve_over_the_first_axis
from ovbench.artifacts.graphs import keep_logits_of
from ovbench.artifacts.ir import IR
from ovbench.artifacts.ir_writer import GraphWriter, WeightsFile
from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.fusing import fuse
from ovbench.artifacts.linears import find_head
from ovbench.artifacts.loading import make_core
from ovbench.models.attention import alibi_slopes, rope_switch

SAMPLED_TOKENS = "sampled_tokens_indices"  # GenAI fills an input of this name.
_ZERO, _ONE = np.int64(0), np.int64(1)


def write_batching_graph(ir: IR, library: Path | None, config: dict[str, Any], xml: Path) -> bool:
    """Returns whether it differs from the stateful one."""
    writer = GraphWriter.open(ir, make_core(library))
    model, slopes, has_long_rope = writer.model, alibi_slopes(config), bool(rope_switch(config))
    head = find_head(model)
    # GenAI gives the head only the tokens that it samples, if that is a MatMul with nothing after it.
    is_known = head is None or (head.get_type_name(), _reader_of(head).get_type_name()) == (
        "MatMul",
        "Result",
    )
    has_convolutions = convolve_over_the_first_axis(model)
    if is_known and not (slopes or has_long_rope or has_convolutions or library):
        shutil.copyfile(ir.xml, xml)
        return False
    sampled = add_sampled_tokens(model)
    if slopes:
        show_alibi(model, slopes)
    if has_long_rope:
        _choose_rope_by_request(model, sampled)
    _hide_head(model)
    if library:
        fuse(model, Extension(library))
    weights = WeightsFile(ir.bin, writable=False)
    weights.learn(ir)
    writer.write(xml, weights)
    return True


def add_sampled_tokens(model: ov.Model) -> ov.Node:
    """An input that says which tokens the head gets."""
    sampled = ops.parameter([-1], ov.Type.i64, name=SAMPLED_TOKENS)
    sampled.output(0).set_names({SAMPLED_TOKENS})
    model.add_parameters([sampled])
    keep_logits_of(model, sampled, _ZERO)
    return sampled


def _hide_head(model: ov.Model) -> None:
    """Behind a conversion that does nothing. If GenAI found the head, it would add that input again."""
    result = model.output(0).get_node()
    logits = result.input_value(0)
    same = ops.convert(logits, logits.get_element_type()).output(0)
    same.set_names(logits.get_names())
    logits.set_names(set())
    result.input(0).replace_source_output(same)


def show_alibi(model: ov.Model, slopes: Sequence[float]) -> None:
    """Paged attention drops the mask, and takes ALiBi's slopes only from one that is built like Bloom's.

    The stateful graph computes the same afterwards.
    """
    # The weights file cannot take new constants, so each slope is the bounds of a clamp.
    zero = ops.convert(ops.constant(np.zeros(1, np.int64)), np.float32)
    heads = ops.concat([ops.clamp(zero, slope, slope) for slope in slopes], 0)
    shape = ops.concat([ops.shape_of(part) for part in (zero, heads, zero, zero)], 0)
    like_blooms = ops.reshape(
        ops.reshape(ops.multiply(heads, zero), ops.shape_of(heads), False), shape, False
    )
    for node in model.get_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            same_mask = ops.select(ops.equal(zero, zero), node.input_value(3), like_blooms)
            node.input(3).replace_source_output(same_mask.output(0))


def _choose_rope_by_request(model: ov.Model, sampled: ov.Node) -> None:
    """The graph chooses its frequencies by the last position of a pass, which here holds other requests too.

    A request's last token is the one that is sampled, provided that a long prompt is not split.
    """
    positions = model.input("position_ids")
    count = ops.gather(ops.shape_of(positions), _ZERO, _ZERO)
    tokens, final = ops.unsqueeze(ops.range(_ZERO, count, _ONE, "i64"), _ONE), ops.subtract(count, _ONE)
    ends = ops.unsqueeze(ops.concat([sampled, ops.unsqueeze(final, _ZERO)], 0), _ZERO)
    next_ends = ops.reduce_min(ops.select(ops.greater_equal(ends, tokens), ends, final), _ONE)
    for node in model.get_ops():
        if node.get_type_name() == "ReduceMax" and node.input_value(0) == positions:
            batch_axis = node
            while batch_axis.get_type_name() != "Unsqueeze":
                batch_axis = _reader_of(batch_axis)
            node.output(0).replace(ops.gather(positions, next_ends, _ZERO).output(0))
            batch_axis.output(0).replace(batch_axis.input_value(0))
    model.validate_nodes_and_infer_types()


def _reader_of(node: ov.Node) -> ov.Node:
    return next(iter(node.output(0).get_target_inputs())).get_node()

"""A stateful graph as GenAI's continuous batching loads it, over the same weights file."""

import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.runtime.graphs import keep_logits_of
from ovbench.runtime.ir import IR
from ovbench.runtime.ir_writer import GraphWriter, WeightsFile
from ovbench.runtime.linears import find_head
from ovbench.runtime.loading import make_core

_SAMPLED_TOKENS = "sampled_tokens_indices"  # GenAI fills an input of this name.


def write_batching_graph(ir: IR, library: Path | None, xml: Path) -> bool:
    """GenAI gives a head only the tokens that it samples, but it knows only a MatMul for one.

    Any other would run on whole prompts, and gets that input here. Returns whether the graph needed it.
    """
    writer = GraphWriter.open(ir, make_core(library))
    head = find_head(writer.model)
    if head is None or head.get_type_name() == "MatMul":
        shutil.copyfile(ir.xml, xml)
        return False
    sampled = ops.parameter([-1], ov.Type.i64, name=_SAMPLED_TOKENS)
    sampled.output(0).set_names({_SAMPLED_TOKENS})
    writer.model.add_parameters([sampled])
    keep_logits_of(writer.model, sampled, np.int64(0))  # Paged attention has its tokens on the first axis.
    weights = WeightsFile(ir.bin, writable=False)
    weights.learn(ir)
    writer.write(xml, weights)
    return True

"""Joins the kernel's operations with the norms, residuals and rotations between them.

In a block like Llama's, all from one attention to the next becomes one operation. OpenVINO's own time for
each node is a third of a small model's token.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.patterns import Norm, Rotation, read_norm, read_residual, read_rotation
from ovbench.artifacts.linears import find_head
from ovbench.artifacts.manifest import FUSED

_NO_NORM = -1.0


class _Stage(NamedTuple):
    linear: ov.Node
    norm: Norm | None
    addition: ov.Node | None


@dataclass
class _Chain:
    x: ov.Output
    residual: ov.Output | None
    stages: list[_Stage]
    rotations: dict[int, Rotation] = field(default_factory=dict)  # By the last stage's result.


def fuse(model: ov.Model, extension: Extension) -> None:
    chains = _chains_in(model)
    _pick_tokens_early(model, chains)
    table = functools.cache(lambda cos, sin: ops.concat([cos, sin], 0).output(0))
    # All are made before any takes its place, as each reads what the others replace.
    for chain, operation in [(chain, _operation_for(chain, extension, table)) for chain in chains]:
        ends = [stage.addition.output(0) for stage in chain.stages if stage.addition][-1:]
        ends += [] if chain.stages[-1].addition else chain.stages[-1].linear.outputs()
        for end, output in zip(ends, operation.outputs(), strict=True):
            _reroute(end, output)
        for rotation in chain.rotations.values():
            _reroute(rotation.rotated, rotation.heads)
    for node in (node for node in model.get_ops() if node.get_type_name() == "PackedRows"):
        tokens, packed, *_ = node.input_values()
        like = ops.constant(np.zeros(1, np.float32)).output(0)
        typed = extension.rows(tokens, packed.get_node(), node.get_attributes()["width"], like)
        typed.set_friendly_name(node.get_friendly_name())
        _reroute(node.output(0), typed.output(0))
    model.validate_nodes_and_infer_types()


def _chains_in(model: ov.Model) -> list[_Chain]:
    chains, open_ends, claimed = list[_Chain](), dict[ov.Node, _Chain](), set[ov.Node]()
    for linear in (node for node in model.get_ordered_ops() if node.get_type_name() == "SparseLinear"):
        norm = read_norm(linear.input_value(0))
        x, (addition, residual) = norm.x if norm else linear.input_value(0), read_residual(linear)
        if addition in claimed:  # Attention and the network may run side by side.
            addition = residual = None
        claimed.add(addition)
        stage, chain = _Stage(linear, norm, addition), open_ends.pop(x.get_node(), None)
        # Of the streams within an operation, only the last can be read from outside.
        inside = {addition, linear, *(norm.nodes if norm else ())}
        is_private = {target.get_node() for target in x.get_target_inputs()} <= inside
        if chain and (not addition or (residual == x and is_private)):
            chain.stages.append(stage)
        else:
            chains.append(chain := _Chain(x, residual, [stage]))
        if addition:
            open_ends[addition] = chain
        elif not linear.get_attributes()["gated"]:
            found = {
                at: turn for at, output in enumerate(linear.outputs()) if (turn := read_rotation(output))
            }
            chain.rotations = found if len({(turn.cos, turn.sin) for turn in found.values()}) == 1 else {}
    return chains


def _pick_tokens_early(model: ov.Model, chains: list[_Chain]) -> None:
    """After the last attention, only the tokens whose logits are wanted need to go on."""
    head = find_head(model)
    if not (
        chains[1:]
        and head == chains[-1].stages[0].linear
        and chains[-1].x.get_node().get_type_name() == "Gather"
    ):
        return
    *_, last, of_head = chains
    normed, *choice = of_head.x.get_node().input_values()
    norm, addition = read_norm(normed), last.stages[-1].addition
    if norm and addition and norm.x == addition.output(0) and len(norm.x.get_target_inputs()) == 2:
        last.x, last.residual = (ops.gather(value, *choice).output(0) for value in (last.x, last.residual))
        of_head.x, of_head.stages = norm.x, [of_head.stages[0]._replace(norm=norm)]


def _operation_for(
    chain: _Chain, extension: Extension, table: Callable[[ov.Output, ov.Output], ov.Output]
) -> ov.Node:
    stages = chain.stages
    attributes = [stage.linear.get_attributes() for stage in stages]
    matrices = [matrix for stage in stages for matrix in stage.linear.input_values()[1:]]
    inputs = [chain.x] if chain.residual is None else [chain.x, chain.residual]
    if gammas := [stage.norm.gamma for stage in stages if stage.norm]:
        inputs.append(ops.concat(gammas, -1).output(0))
    inputs += [table(turn.cos, turn.sin) for turn in itertools.islice(chain.rotations.values(), 1)]
    plan = {
        "rows": [rows for stage in attributes for rows in stage["rows"]],
        "matrices": [len(stage["rows"]) for stage in attributes],
        "gated": [int(stage["gated"]) for stage in attributes],
        "epsilons": [stage.norm.epsilon if stage.norm else _NO_NORM for stage in stages],
        "adding": sum(stage.addition is not None for stage in stages),
        "rotated": sum(1 << at for at in chain.rotations),
    }
    operation = extension.stages(inputs, matrices, plan)
    operation.set_friendly_name(FUSED.join(stage.linear.get_friendly_name() for stage in stages))
    return operation


def _reroute(old: ov.Output, new: ov.Output) -> None:
    new.add_names(old.get_names())
    for target in old.get_target_inputs():
        target.replace_source_output(new)

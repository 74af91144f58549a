"""A mixture of experts in the graph. Its tokens are sorted by expert, so only the chosen are read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.opset17 import grouped_matmul

from ovbench.compression.assemble.layers import LayerBuilder, WrittenLayer
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.mixtures import ROLES, Mixture
from ovbench.system.errors import InputError


def stacked(name: str, experts: Sequence[Encoded]) -> Encoded:
    """One matrix of all the experts, which are its first axis."""
    if (
        len(
            {
                (expert.element_type, expert.values.dtype, expert.values.shape, expert.zero_point is None)
                for expert in experts
            }
        )
        > 1
    ):
        raise InputError(
            f"The experts of {name} are stored in different types. Use a recipe other than keep."
        )
    inputs = experts[0].values[0].size

    def stack(part: str, usual: Any = None) -> np.ndarray | None:
        parts: list[Any] = [getattr(expert, part) for expert in experts]
        return (
            None
            if all(part is None for part in parts)
            else np.stack([usual if part is None else part for part in parts])
        )

    return Encoded(
        np.stack([expert.values for expert in experts]),
        stack("scale"),
        stack("zero_point"),
        experts[0].element_type,
        stack("order", np.arange(inputs, dtype=np.int32)),
        stack("smooth", np.ones(inputs, np.float32)),
    )


def build_mixture(
    builder: LayerBuilder, mixture: Mixture, layers: Callable[[str], WrittenLayer], joined: ov.Node
) -> ov.Node:
    """`joined` is the stand-in's input: the tokens, their experts as floats, and the experts' shares."""
    x, as_floats, shares = joined.input_values()
    chosen = ops.reshape(ops.convert(as_floats.get_node().input_value(0), np.int32), np.array([-1]), False)
    experts, order = _sorted(chosen)
    reached = ops.less_equal(
        ops.unsqueeze(experts, np.int32(0)), np.arange(len(mixture.experts), dtype=np.int32)[:, None]
    )
    ends = ops.reduce_sum(ops.convert(reached, np.int32), np.int32(1))

    def project(role: str, rows: ov.Node) -> ov.Node:
        name = f"{mixture.name}.{role}"
        layer = layers(name)

        def of_each_row(part: str) -> ov.Node:
            return ops.gather(builder.refer_to(getattr(layer, part), f"{name}.{part}"), experts, np.int32(0))

        rows = ops.gather_elements(rows, of_each_row("order"), 1) if layer.order else rows
        rows = ops.multiply(rows, of_each_row("smooth")) if layer.smooth else rows
        output = grouped_matmul(rows, builder.weights(name, layer, leading=2), ends, name=name)
        output.set_friendly_name(name)
        return ops.add(output, of_each_row("bias")) if layer.bias else output

    tokens = ops.gather(x, ops.divide(order, np.int32(mixture.chosen)), np.int32(0))
    gate, up = (project(role, tokens) for role in ROLES[:2])
    if clamping := mixture.clamping:
        gate = ops.swish(ops.minimum(gate, np.float32(clamping.limit)), np.float32(clamping.steepness))
        up = ops.add(ops.clamp(up, -clamping.limit, clamping.limit), np.float32(1))
    else:
        gate = ops.gelu(gate, "tanh") if mixture.has_gelu else ops.swish(gate)
    answers = ops.gather(project(ROLES[2], ops.multiply(gate, up)), _sorted(order)[1], np.int32(0))
    by_token = ops.reshape(answers, np.array([-1, mixture.chosen, mixture.outputs]), False)
    return ops.reduce_sum(ops.multiply(by_token, ops.unsqueeze(shares, np.int32(-1))), np.int32(1))


def _sorted(values: ov.Node | ov.Output) -> list[ov.Output]:
    """The values in rising order, and where each came from."""
    count = ops.squeeze(ops.shape_of(values), np.int32(0))
    return ops.topk(values, count, 0, "min", "value").outputs()

"""Finds the linear layers of any LLM graph, whatever their weights are stored as."""

import math
from dataclasses import dataclass

import openvino as ov

# What may stand between a stored weight and its MatMul. The weight always comes in at input 0.
_DECOMPRESSION = {"Convert", "Multiply", "Subtract", "Reshape", "Transpose", "FakeQuantize"}
UNCOMPRESSED_SUFFIX = "/uncompressed"  # Of a small layer that no recipe changes, such as a router.
_AFTER_HEAD = {"Result", "Convert", "Add", "Multiply", "Divide", "Tanh", "Reshape", "Transpose"}


@dataclass(frozen=True)
class Linear:
    matmul: ov.Node  # Or the 1x1 convolution that stands for it.
    weight: ov.Node  # The stored constant.
    zero_point: ov.Node | None

    @property
    def name(self) -> str:
        return self.matmul.get_friendly_name()

    @property
    def parameters(self) -> int:
        return math.prod(self.weight.get_output_shape(0))

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs by inputs."""
        sizes = list(self.matmul.get_input_shape(1))
        if self.matmul.get_type_name() == "Convolution":
            return sizes[0], sizes[1]
        rows, columns = sizes[-2:]
        return (rows, columns) if self.matmul.get_attributes().get("transpose_b", True) else (columns, rows)

    @property
    def experts(self) -> int:
        return self.parameters // math.prod(self.shape)

    @property
    def has_int8_input(self) -> bool:
        return (
            _below(self.matmul.input_value(0).get_node(), "Transpose", "Reshape").get_type_name()
            == "FakeQuantize"
        )


def find_linears(model: ov.Model) -> list[Linear]:
    linears = []
    for node in model.get_ordered_ops():
        if (
            node.get_type_name() not in ("MatMul", "Convolution", "GroupedMatMul")
            or node.get_input_partial_shape(1).is_dynamic
        ):
            continue
        weight, zero_point = node.input_value(1).get_node(), None
        while weight.get_type_name() in _DECOMPRESSION:
            if weight.get_type_name() == "Subtract":
                zero_point = _below(weight.input_value(1).get_node(), "Convert", "Reshape")
            weight = weight.input_value(0).get_node()
        if weight.get_type_name() == "Constant" and len(weight.get_output_shape(0)) >= 2:
            linears.append(Linear(node, weight, zero_point))
    return linears


def chosen_experts(model: ov.Model) -> int | None:
    """For each token, as the routers pick them."""
    counts = (node.input_value(1).get_node() for node in model.get_ops() if node.get_type_name() == "TopK")
    return next((int(count.data.item()) for count in counts if count.get_type_name() == "Constant"), None)


def find_head(model: ov.Model) -> ov.Node | None:
    """The linear layer that gives the logits."""
    logits = next((output for output in model.outputs if "logits" in output.get_names()), model.output(0))
    node = logits.get_node()
    while node.get_type_name() in _AFTER_HEAD:
        node = node.input_value(0).get_node()
    return node if node.get_type_name() in ("MatMul", "Convolution", "SparseLinear") else None


def _below(node: ov.Node, *passed_over: str) -> ov.Node:
    while node.get_type_name() in passed_over:
        node = node.input_value(0).get_node()
    return node

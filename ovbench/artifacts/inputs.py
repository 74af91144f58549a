"""Shapes and valid values for the inputs of an LLM graph."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ovbench.artifacts.ir import Port
from ovbench.system.errors import InputError

Shape = tuple[int, ...]

_NUMPY_TYPES = {"i64": "int64", "i32": "int32", "f32": "float32", "f16": "float16", "boolean": "bool"}


@dataclass(frozen=True)
class Pass:
    """One forward pass: `tokens` new tokens after `past` cached ones, in each of `batch` sequences."""

    batch: int
    tokens: int
    past: int


def input_shape(port: Port, forward: Pass) -> Shape:
    if port.is_cache:
        if port.shape.count(None) != 2 and not port.is_recurrent:
            raise InputError(
                f"The shape of {port.name} does not follow from the IR. Give it with --data-shape."
            )
        free = iter((forward.batch, forward.past))
        return tuple(next(free) if size is None else size for size in port.shape)
    known = {
        "input_ids": (forward.batch, forward.tokens),
        "position_ids": (forward.batch, forward.tokens),
        "token_type_ids": (forward.batch, forward.tokens),
        "attention_mask": (forward.batch, forward.past + forward.tokens),
        "beam_idx": (forward.batch,),
    }
    if port.name not in known:
        raise InputError(
            f"ovbench does not know how to fill the input '{port.name}'. Export a plain text model."
        )
    return require_fit(port, known[port.name])


def require_fit(port: Port, shape: Shape) -> Shape:
    if len(shape) != len(port.shape) or any(
        fixed not in (None, size) for fixed, size in zip(port.shape, shape, strict=True)
    ):
        declared = ",".join("?" if size is None else str(size) for size in port.shape)
        raise InputError(
            f"{port.name} is [{declared}] in the IR, and cannot be {list(shape)}. Ask for a shape that fits."
        )
    return shape


def input_values(port: Port, shape: Shape, token_ids: np.ndarray, past: int) -> np.ndarray:
    if port.element_type not in _NUMPY_TYPES:
        raise InputError(
            f"The input {port.name} is {port.element_type}, which .npy files cannot hold. Export it as f32."
        )
    if port.is_cache:
        values = np.random.default_rng(0).standard_normal(shape, np.float32) * bool(past)
    else:
        values = {
            "input_ids": token_ids,
            "position_ids": past + np.arange(token_ids.shape[1]),
            "attention_mask": np.array(1),
            "beam_idx": np.arange(shape[0]),
        }.get(port.name, np.array(0))
    return np.broadcast_to(values, shape).astype(_NUMPY_TYPES[port.element_type], order="C")


def prompt_inputs(ports: Iterable[Port], token_ids: np.ndarray, past: int = 0) -> dict[str, np.ndarray]:
    """Everything that a pass over `token_ids` needs: the first, or on a stateful graph a later one."""
    forward = Pass(token_ids.shape[0], token_ids.shape[1], past)
    return {port.name: input_values(port, input_shape(port, forward), token_ids, past) for port in ports}

"""A checkpoint's tensors under the names and in the layouts that ovbench reads, whatever its files hold."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ovbench.models.text_model import TEXT_NAMES
from ovbench.system.errors import InputError

if TYPE_CHECKING:
    import torch

_RENAMED = (
    *TEXT_NAMES.items(),
    (r"^embed_out\.", "lm_head."),  # GPT-NeoX
    # These three are Granite's, and the rest Mixtral's.
    (r"(\.block_sparse_moe\.)input_linear\.weight$", r"\1experts.gate_up_proj"),
    (r"(\.block_sparse_moe\.)output_linear\.weight$", r"\1experts.down_proj"),
    (r"(\.block_sparse_moe\.router\.)layer\.", r"\1"),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
)
_TABLES, _OF_ONE_TABLE = "model.embed_tokens_per_layer.weight", "model.per_layer_projection_norm.weight"
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MX_BLOCK = 32
_FP8_BLOCK = 128


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.


class View(NamedTuple):
    header: Header
    read: Callable[[tuple[Any, ...]], torch.Tensor]  # At an index of the first axes. It may map a file.
    stored_as: str = ""  # The float type narrower than 16 bits that it is widened from.


Views = dict[str, View]


def own_name(stored: str) -> str:
    return functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), _RENAMED, stored)


def in_own_layout(stored: Views, fp8_block: tuple[int, int] | None = None) -> Views:
    views = {own_name(name): view for name, view in stored.items()}
    if not any(".block_sparse_moe.router." in name for name in views):
        views = {
            re.sub(r"\.block_sparse_moe\.(?=experts|gate\.)", ".mlp.", name): views[name] for name in views
        }
    for name in list(views):
        whole, _, part = name.rpartition(".")
        if part == "bitmask" and f"{whole}.compressed" in views and _is_tensor_name(whole):
            views[whole] = _unmasked(whole, views)
    for name in list(views):
        if name in views and views[name].header.dtype.upper().startswith(("F8_E4M3", "F8_E5M2", "FLOAT8")):
            views[name] = _from_fp8(name, views, fp8_block)
        elif name.endswith("_blocks") and (whole := name.removesuffix("_blocks")) + "_scales" in views:
            views[whole] = _from_mxfp4(views.pop(name), views.pop(f"{whole}_scales"))
    if _TABLES in views and _OF_ONE_TABLE in views:
        views |= _of_each_layer(views.pop(_TABLES), views[_OF_ONE_TABLE].header.shape[0])
    for name in [name for name in views if name.endswith(".experts.gate_up_proj")]:
        views |= _of_each_expert(name.removesuffix(".gate_up_proj"), views)
    return views


def headers_in_own_layout(headers: dict[str, Header]) -> dict[str, Header]:
    """Of weights that are not at hand. A masked tensor may come out a little wider than it is."""

    def unread(_index: tuple[int, ...]) -> torch.Tensor:
        raise AssertionError("only the headers are known")

    known = {name: View(header, unread) for name, header in headers.items() if not name.endswith(".shape")}
    return {name: view.header for name, view in in_own_layout(known).items()}


def _is_tensor_name(name: str) -> bool:
    """Before 0.9, compressed-tensors masked every tensor. Later it masks layers, and names those."""
    return name.rpartition(".")[2].startswith(("weight", "bias", "input_"))


def _unmasked(name: str, views: Views) -> View:
    mask, values = views.pop(f"{name}.bitmask"), views.pop(f"{name}.compressed")
    views.pop(f"{name}.row_offsets", None)
    shape = (
        tuple(views.pop(f"{name}.shape").read(()).flatten().tolist()) if f"{name}.shape" in views else None
    )
    shape = shape or (*mask.header.shape[:-1], 8 * mask.header.shape[-1])

    def read(index: tuple[int, ...]) -> torch.Tensor:
        import numpy as np
        import torch

        bits = np.unpackbits(mask.read(()).numpy(), axis=-1, count=shape[-1], bitorder="little")
        is_kept, kept = torch.from_numpy(bits).bool(), values.read(()).flatten()
        if is_kept.shape != shape or is_kept.sum() != len(kept):
            raise InputError(f"The bitmask of {name} does not fit its values. Download the checkpoint again.")
        return kept.new_zeros(shape).masked_scatter_(is_kept, kept)[index]

    return View(Header(shape, values.header.dtype), read)


def _from_fp8(name: str, views: Views, block: tuple[int, int] | None) -> View:
    """Its scale is one number, one for each row or group, or one for each block."""
    codes = views[name]
    scales = next(
        (views.pop(scale) for scale in (f"{name}_scale", f"{name}_scale_inv") if scale in views), None
    )
    if f"{name}_global_scale" in views or (
        scales and not scales.header.dtype.startswith(("F32", "F16", "BF16"))
    ):
        raise InputError(f"{name} is FP8 with scales that ovbench cannot read. Use the float checkpoint.")
    if name.endswith(("_scale", "_zero_point")):
        return codes  # Of FP4 weights, which are refused later.
    for unused in ("input_scale", "activation_scale", "weight_zero_point", "input_zero_point"):
        views.pop(f"{name.rpartition('.')[0]}.{unused}", None)

    def read(index: tuple[int, ...]) -> torch.Tensor:
        weights = codes.read(index).float()
        if scales is None:
            return weights
        factors = scales.read(index).float()
        factors = factors.reshape(*factors.shape, *[1] * (weights.ndim - factors.ndim))
        for axis in (-2, -1):
            length, count = weights.shape[axis], factors.shape[axis]
            if count > 1:
                declared = (block or (_FP8_BLOCK, _FP8_BLOCK))[axis]
                size = (
                    declared
                    if -(-length // declared) == count and (block or length % count)
                    else length // count
                )
                if -(-length // size) != count:
                    raise InputError(f"The scales of {name} fit no block size. Check its config.")
                factors = factors.repeat_interleave(size, axis).narrow(axis, 0, length)
        return weights.mul_(factors)

    return View(Header(codes.header.shape, "F16"), read, "FP8")


def _from_mxfp4(blocks: View, scales: View) -> View:
    """As gpt-oss has it: experts by outputs by blocks of 16 bytes. Its floats are inputs by outputs."""
    experts, outputs, count, _ = blocks.header.shape

    def read(index: tuple[int, ...]) -> torch.Tensor:
        import torch

        codes, levels = blocks.read(index).long(), torch.tensor([*_E2M1, *(-level for level in _E2M1)])
        weights = torch.stack([levels[codes & 15], levels[codes >> 4]], dim=-1).flatten(-2)
        return weights.ldexp(scales.read(index).int()[..., None] - 127).flatten(-2).transpose(-1, -2)

    return View(Header((experts, count * _MX_BLOCK, outputs), "BF16"), read, "MXFP4")


def _of_each_layer(tables: View, width: int) -> Views:
    """Gemma 4 has a table of tokens for each block. Side by side, they are too large to read at once."""
    (tokens, total), stem = tables.header.shape, _TABLES.removesuffix("weight")

    def part(start: int) -> View:
        def read(index: tuple[Any, ...]) -> torch.Tensor:
            return tables.read((*(index or [slice(None)]), slice(start, start + width))).contiguous()

        return View(Header((tokens, width), tables.header.dtype), read, tables.stored_as)

    return {f"{stem}{start // width}.weight": part(start) for start in range(0, total, width)}


def _of_each_expert(name: str, views: Views) -> Views:
    """Fused experts have all in one tensor, the gate before the up. With biases they are gpt-oss's, which
    are inputs by outputs, and alternate the two."""
    is_biased, found = f"{name}.gate_up_proj_bias" in views, {}

    def part(view: View, expert: int, rows: slice) -> View:
        shape = view.header.shape[:0:-1] if is_biased else view.header.shape[1:]

        def read(index: tuple[int, ...]) -> torch.Tensor:
            tensor = view.read((expert,))
            return (tensor.t() if is_biased else tensor)[rows][index].contiguous()

        header = Header((len(range(shape[0])[rows]), *shape[1:]), view.header.dtype)
        return View(header, read, view.stored_as)

    for suffix, kind in (("", "weight"), ("_bias", "bias"))[: 1 + is_biased]:
        if f"{name}.down_proj{suffix}" not in views:
            raise InputError(
                f"The checkpoint lacks {name}.down_proj{suffix}. Check that all its files are there."
            )
        both, down = (
            views.pop(f"{name}.{projection}{suffix}") for projection in ("gate_up_proj", "down_proj")
        )
        half = both.header.shape[1] // 2
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if is_biased else (slice(half), slice(half, None))
        for expert in range(both.header.shape[0]):
            for role, view, rows in (("gate", both, gate), ("up", both, up), ("down", down, slice(None))):
                found[f"{name}.{expert}.{role}_proj.{kind}"] = part(view, expert, rows)
    return found

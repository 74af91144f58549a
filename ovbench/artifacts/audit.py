"""Counts types, zeros and bytes in a saved IR. It trusts nothing that the build believed."""

import numpy as np
import openvino as ov

from ovbench.artifacts.ir import IR
from ovbench.artifacts.ir_writer import ELEMENT_TYPES, unpack_codes
from ovbench.artifacts.linears import UNCOMPRESSED_SUFFIX, Linear, chosen_experts, find_head, find_linears
from ovbench.artifacts.manifest import Audit, LayerAudit
from ovbench.system.errors import InputError, summarize

_NF4_ZERO_CODE = 7


def audit_ir(ir: IR) -> Audit:
    try:
        model = ov.Core().read_model(ir.xml)
    except RuntimeError as error:
        if any(name in str(error) for name in ("SparseLinear", "PackedRows", "PackedExperts")):
            raise InputError(
                f"{ir.xml.parent} is an export for ovbench's kernel. Give the variant that it came from."
            ) from None
        raise InputError(f"OpenVINO cannot read {ir.xml} ({summarize(error)}). Export it again.") from None
    head = find_head(model)
    head_name = head.get_friendly_name() if head else None
    linears, chosen = find_linears(model), chosen_experts(model)
    apart = [linear for linear in linears if linear.name.endswith(UNCOMPRESSED_SUFFIX)]
    layers = [
        _audit_layer(ir, linear, linear.name == head_name, chosen)
        for linear in linears
        if linear not in apart
    ]
    if not layers:
        raise InputError(f"{ir.xml} has no linear layers, so it is no language model. Check the folder.")
    in_blocks = [layer for layer in layers if not layer.is_head]
    parameters = sum(layer.parameters for layer in layers)
    return Audit(
        weight_bytes=ir.bin.stat().st_size,
        sparsity=sum(layer.zeros for layer in in_blocks)
        / max(1, sum(layer.parameters for layer in in_blocks)),
        weight_bits=8 * sum(layer.weight_bytes for layer in layers) / parameters,
        int8_activation_share=sum(layer.parameters for layer in layers if layer.int8_activations)
        / parameters,
        layers=layers,
        uncompressed_bytes=sum(linear.weight.get_byte_size() for linear in apart),
    )


def read_codes(ir: IR, constant_name: str) -> np.ndarray:
    """A constant's stored values. Read from the file, as a mapping would keep every layer resident."""
    stored = ir.constants[constant_name]
    raw = np.fromfile(ir.bin, np.uint8, stored.size, offset=stored.offset)
    bits = ELEMENT_TYPES[stored.element_type].bitwidth
    if bits < 8:
        return unpack_codes(raw, bits, stored.shape)
    numpy_type = {"i8": "i1", "f16": "f2", "f32": "f4"}.get(stored.element_type, f"u{bits // 8}")
    codes = raw.view(numpy_type).reshape(stored.shape)
    return codes << 1 if stored.element_type == "bf16" else codes  # Without the sign, so that -0 is a zero.


def _audit_layer(ir: IR, linear: Linear, is_head: bool, chosen: int | None) -> LayerAudit:
    stored = ir.constants[linear.weight.get_friendly_name()]
    codes = read_codes(ir, linear.weight.get_friendly_name())
    zero: np.ndarray | int = _NF4_ZERO_CODE if stored.element_type == "nf4" else 0
    if linear.zero_point is not None:
        zero = read_codes(ir, linear.zero_point.get_friendly_name())
    return LayerAudit(
        name=linear.name,
        shape=linear.shape,
        is_head=is_head,
        weight_type=stored.element_type,
        weight_bytes=stored.size,
        zeros=int(np.count_nonzero(codes == zero)),
        largest_integer=max(int(codes.max()), -int(codes.min()))
        if stored.element_type in ("i8", "u8")
        else None,
        int8_activations=linear.has_int8_input,
        experts=linear.experts,
        chosen=min(chosen or linear.experts, linear.experts),
    )

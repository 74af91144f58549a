"""Holds the audit of a saved variant against its recipe."""

from collections.abc import Iterator

import numpy as np

from ovbench.compress.plan import Job
from ovbench.compress.prune.blocks import ALREADY_SPARSE_SLACK
from ovbench.compress.recipe import Quantize
from ovbench.errors import OvbenchError
from ovbench.runtime.audit import read_codes
from ovbench.runtime.ir import IR
from ovbench.runtime.manifest import LARGEST_SAFE_INTEGER, Audit


def require_conformance(job: Job, ir: IR, audit: Audit, layer_names: set[str], *, pruned_here: bool) -> None:
    miss = next(_misses(job, ir, audit, layer_names, pruned_here), None)
    if miss:
        raise OvbenchError(f"{job.name} misses its recipe, and was not kept: {miss}.")


def _misses(job: Job, ir: IR, audit: Audit, layer_names: set[str], pruned_here: bool) -> Iterator[str]:
    prune, quantize = job.recipe.prune, job.recipe.quantize
    for name in sorted(layer_names ^ {layer.name for layer in audit.layers}):
        yield f"the graph and the model disagree on the linear layer {name}"
    for layer in audit.layers:
        expected_type = _stored_type(quantize, layer.is_head)
        is_kept = quantize and quantize.scheme == "keep"  # Its types are the checkpoint's.
        if layer.weight_type != expected_type and not is_kept:
            yield f"{layer.name} is stored as {layer.weight_type}, not {expected_type}"
        if quantize and quantize.overflow_fix and not is_kept and layer.can_saturate:
            yield f"{layer.name} has weights beyond {LARGEST_SAFE_INTEGER}, which can saturate"
        if prune and prune.n_of_m and pruned_here and not layer.is_head:
            kept, of = prune.n_of_m
            codes = read_codes(ir, f"{layer.name}.weight")
            if np.count_nonzero(codes.reshape(-1, of), axis=1).max() > kept:
                yield f"{layer.name} breaks the pattern {prune.pattern}"
    if quantize and quantize.has_int8_inputs and not audit.int8_activation_share:
        yield "no layer measured as fit for int8 activations; raise quantize.max_activation_error"
    if prune and audit.sparsity < prune.sparsity - (1e-9 if pruned_here else ALREADY_SPARSE_SLACK):
        yield f"{audit.sparsity:.2%} of its block weights are zero, not {prune.sparsity:.2%}"


def _stored_type(quantize: Quantize | None, is_head: bool) -> str:
    if quantize is None:
        return "f32"
    if quantize.is_4bit and not is_head:
        return "nf4" if quantize.scheme == "nf4" else "i4" if quantize.symmetric else "u4"
    return {"fp16": "f16", "bf16": "bf16"}.get(quantize.scheme, "i8")

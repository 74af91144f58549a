"""Holds the audit of a saved variant against its recipe."""

from collections.abc import Iterator

import numpy as np

from ovbench.artifacts.audit import read_codes
from ovbench.artifacts.ir import IR
from ovbench.artifacts.manifest import Audit
from ovbench.compression.plan import Job
from ovbench.compression.prune.blocks import ALREADY_SPARSE_SLACK
from ovbench.system.errors import OvbenchError


def require_conformance(job: Job, ir: IR, audit: Audit, layer_names: set[str], *, pruned_here: bool) -> None:
    miss = next(_misses(job, ir, audit, layer_names, pruned_here), None)
    if miss:
        raise OvbenchError(f"{job.name} misses its recipe, and was not kept: {miss}.")


def _misses(job: Job, ir: IR, audit: Audit, layer_names: set[str], pruned_here: bool) -> Iterator[str]:
    prune = job.recipe.prune
    for name in sorted(layer_names ^ {layer.name for layer in audit.layers}):
        yield f"the graph and the model disagree on the linear layer {name}"
    yield from job.recipe.scheme.misses(audit)
    for layer in audit.layers:
        if prune and prune.n_of_m and pruned_here and not layer.is_head:
            kept, of = prune.n_of_m
            codes = read_codes(ir, f"{layer.name}.weight")
            if f"{layer.name}.zero_point" in ir.constants:
                codes = codes != read_codes(ir, f"{layer.name}.zero_point")
            if np.count_nonzero(codes.reshape(-1, of), axis=1).max() > kept:
                yield f"{layer.name} breaks the pattern {prune.pattern}"
    if prune and audit.sparsity < prune.sparsity - (1e-9 if pruned_here else ALREADY_SPARSE_SLACK):
        yield f"{audit.sparsity:.2%} of its block weights are zero, not {prune.sparsity:.2%}"

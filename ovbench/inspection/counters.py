"""Where the time of a token, and of a prompt, goes: from OpenVINO's counters on the graph of its export."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ovbench.artifacts.executed import LINEAR_NODES
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.loading import make_core
from ovbench.artifacts.manifest import Packing
from ovbench.artifacts.paged import PagedModel
from ovbench.engines.looping import WARM_STEPS, random_prompt, wall_clock
from ovbench.engines.openvino.generator import Loaded, OpenVinoGenerator

PARTS = ("linear layers", "attention", "head", "the rest")
_ATTENTION_NODES = (
    "PagedAttention",
    "ScaledDotProductAttention",
    "MatMul",
    "Softmax",
    "Concatenation",
    "MemoryInput",
)


class _PagedGenerator(PagedModel):
    def prefill(self, prompt: np.ndarray) -> None:
        self._chosen = self.feed(list(prompt), last=1).argmax(axis=1)

    def decode(self) -> None:
        self.prefill(self._chosen[:, None])


def profile(
    graph_set: GraphSet, config: dict[str, str], batch: int, context: int, new_tokens: int
) -> dict[str, dict[str, float]]:
    """Milliseconds of one pass, by phase and part. The rest includes the runtime's time between layers."""
    config, prompt = (
        config | {"PERF_COUNT": "YES"},
        random_prompt(graph_set.variant.vocabulary or 2, batch, context),
    )
    model: Any
    generator: _PagedGenerator | OpenVinoGenerator
    if graph_set.is_paged:
        generator = model = _PagedGenerator(*graph_set.for_paging, config)
    else:
        model = Loaded.from_file(make_core(graph_set.library), graph_set.graph("stateful").xml, config)
        generator = OpenVinoGenerator(model)
    generator.prefill(prompt[:, : max(1, context - WARM_STEPS)])
    for _ in range(WARM_STEPS):
        generator.decode()
    parts, passes = _parts_by_node(model.compiled, graph_set), 1 + WARM_STEPS

    def totals() -> Counter[str]:
        sums: Any = Counter()
        for node in model.request.profiling_info:  # Each counter is a mean over all passes so far.
            sums[parts.get(node.node_name)] += 1000 * node.real_time.total_seconds() * passes
        return sums

    def split(work: Callable[[], None], repeats: int) -> dict[str, float]:
        nonlocal passes
        before, wall = totals(), sum(wall_clock(work) for _ in range(repeats))
        passes += repeats
        after = totals()
        spent = {part: max(0, after[part] - before[part]) / repeats for part in PARTS[:-1]}
        return spent | {PARTS[-1]: max(0, wall / repeats - sum(spent.values()))}

    decode = split(generator.decode, new_tokens - 1)
    generator.reset()
    return {"decode": decode, "prefill": split(lambda: generator.prefill(prompt), 1)}


def _parts_by_node(compiled: Any, graph_set: GraphSet) -> dict[str, str]:
    layers = {layer.name for layer in graph_set.variant.audit.layers}
    packing = graph_set.our_kernel.packing if graph_set.our_kernel else Packing()
    parts = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        name, kind = node.get_friendly_name(), node.rt_info["layerType"].value
        has_weights = kind != "MatMul" or layers & set(node.rt_info["originalLayersNames"].value.split(","))
        if packing.layers_of(name) or (kind in LINEAR_NODES and has_weights):
            parts[name], last_linear = "linear layers", name
        elif kind in _ATTENTION_NODES:
            parts[name] = "attention"
    return parts | {last_linear: "head"}

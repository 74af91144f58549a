"""A variant on its way to being timed in GenAI: how its passes are scheduled, and what really ran."""

import contextlib
import math
import re
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.ir import paged_token_bytes
from ovbench.artifacts.server.deployment import BLOCK_TOKENS
from ovbench.engines.base import Job
from ovbench.engines.commands import PYTHON, Command, Script, Values, engine_command
from ovbench.engines.openvino.family import require_paged_cache
from ovbench.engines.openvino.setup import RUNTIME_BYTES, VariantSetup
from ovbench.engines.sessions import Remote
from ovbench.models.attention import rope_switch
from ovbench.models.sizes import activation_bytes, state_bytes
from ovbench.system.child import call_in_child
from ovbench.system.errors import OvbenchError, Skipped
from ovbench.system.scratch import scratch_folder

Probes = dict[Hashable, str]  # The executed graphs, by the graph and the settings that were compiled.
NAME = "OpenVINO GenAI"
_SPARE_CACHE = 1.5  # Over the average request's, where their lengths differ.
_PROPERTY = re.compile(r"^  ([A-Z_]+): (.*)$", re.MULTILINE)


class _PagedSetup(VariantSetup):
    def __init__(self, job: Job[Variants], int8_form: str | None, probes: Probes) -> None:
        super().__init__(job, int8_form)
        self._probes = probes

    def prepare(self) -> None:
        """GenAI does not show its kernels, so the same graph is compiled once more to see them."""
        super().prepare()
        properties = self._plugin_config()
        if (key := (self._graph.xml, *properties.items())) not in self._probes:
            self._preload()
            self._probes[key] = call_in_child(_executed_graph, self._graph_set, properties)
        self._take_kernels(self._probes[key], properties)
        executed = self.findings.executed
        executed.fused_attention, executed.engine_version = True, metadata.version("openvino-genai")

    def take_report(self, report: dict[str, Any]) -> None:
        properties = dict(_PROPERTY.findall(report["log"]))
        if "INFERENCE_PRECISION_HINT" not in properties:
            raise OvbenchError(
                "GenAI did not say what it compiled. Install the version that ovbench requires."
            )
        super().take_report({"properties": properties})

    def _plan(self) -> None:
        require_paged_cache(self._case)
        self._use_graphs(self._graph_set.graph("stateful"))

    def _command(self, more: Values) -> Command:
        values = {**self._model_flags(), "--variant": self._variant.folder, **more}
        return engine_command("genai", self._case, self.job.seconds, values)


class GenerationSetup(_PagedSetup):
    def open(self) -> AbstractContextManager[Remote]:
        self._preload()
        return self._start(NAME, self._command({}))

    def script(self) -> Script:
        return Script(PYTHON, [self._command({})], [self._variant])

    def _plan(self) -> None:
        self._require_one_stream()
        super()._plan()
        self._require_memory(self._memory_beside(self.findings.weight_bytes or 0))


class ServingSetup(_PagedSetup):
    _has_whole_prompts = False

    def memory_needed(self) -> int:
        activations = activation_bytes(self._variant.config, self.load.batched_tokens, self.load.in_flight)
        cache = int(self._cache_blocks * self._block_bytes) + self.load.in_flight * state_bytes(
            self._variant.config
        )
        return RUNTIME_BYTES + (self.findings.weight_bytes or 0) + cache + activations

    @contextlib.contextmanager
    def open(self) -> Iterator[Remote]:
        self._preload()
        with (
            self.load.session_flags() as flags,
            self._start(NAME, self._serving({**flags, **self.load.next_round()})) as session,
        ):
            yield session

    def cache_tokens(self) -> int:
        return self._cache_blocks * BLOCK_TOKENS

    def script(self) -> Script:
        return Script(PYTHON, [self._serving(self.load.script_flags())], [self._variant])

    def _plan(self) -> None:
        super()._plan()
        self._plan_load()
        if self.load.prefix_caching and state_bytes(self._variant.config):
            raise Skipped(
                "With recurrent layers, GenAI's prefix cache gives wrong answers. Leave out --prefix-caching."
            )
        if (longest := max(self.load.lengths)) > (rope_switch(self._variant.config) or math.inf):
            self._take_whole_prompts(longest)
        self._require_memory(self.memory_needed())

    def _take_whole_prompts(self, longest: int) -> None:
        """With long rope, each of a prompt's tokens depends on the length of all of it."""
        if self._case.work.prefix_caching or (self._case.work.batched_tokens or longest) < longest:
            raise Skipped(
                f"Its long rope needs each prompt in one pass, of up to {longest:,} tokens. "
                "Leave out --prefix-caching and --batched-tokens."
            )
        self.load.least_batched_tokens = max(self.load.least_batched_tokens, longest)
        self._has_whole_prompts = True
        self._note("Each prompt ran in one pass, as its long rope needs.")

    def _serving(self, of_load: Values) -> Command:
        cache = {"--cache-blocks": self._cache_blocks, "--whole-prompts": self._has_whole_prompts}
        sequences = {"--sequences": self.load.in_flight} if state_bytes(self._variant.config) else {}
        return self._command({**of_load, **cache, **sequences})

    @property
    def _block_bytes(self) -> float:
        return BLOCK_TOKENS * paged_token_bytes(self._cached_values, self._case.kv_dtype)

    @property
    def _cache_blocks(self) -> int:
        if gigabytes := self._case.work.cache_size:
            return max(1, int(gigabytes * 1e9 / self._block_bytes))
        longest, in_flight = math.ceil(max(self.load.lengths) / BLOCK_TOKENS), self.load.in_flight
        usual = self.load.cached_tokens() / BLOCK_TOKENS + in_flight  # Each has a block that is not full.
        # What people have left behind takes room too, until it is the oldest.
        most = math.inf if self.load.has_people and self.load.prefix_caching else in_flight * longest
        return math.ceil(min(most, longest + _SPARE_CACHE * usual))


def _executed_graph(graph_set: GraphSet, properties: dict[str, str]) -> str:
    import openvino as ov

    from ovbench.artifacts.paged import PagedModel

    model = PagedModel(*graph_set.for_paging, properties)
    model.feed([np.zeros(1, np.int64)])
    with scratch_folder() as scratch:
        ov.serialize(model.compiled.get_runtime_model(), xml := Path(scratch, "executed.xml"))
        return xml.read_text()

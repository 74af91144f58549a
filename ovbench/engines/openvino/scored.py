"""A variant with a kernel, as it is scored: through the graph and the cache of its export."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts.graph_set import GraphSet
from ovbench.engines.decoding import CachedModel
from ovbench.results.schema import Case


@dataclass(frozen=True)
class OpenVinoModel:
    case: Case
    graph_set: GraphSet

    @property
    def folder(self) -> Path:
        return self.graph_set.variant.folder

    @property
    def properties(self) -> dict[str, str]:
        case, precision = self.case, str(self.case.inference_precision)
        cache = case.kv_dtype if case.quantized_cache or case.kv_dtype == precision else None
        return (
            {"KV_CACHE_PRECISION": "bf16" if precision == "bf16" else "f16"}
            | json.loads(case.runtime.load_config or "{}")
            | ({"KV_CACHE_PRECISION": cache} if cache else {})
            | {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": str(case.threads)}
        )

    @property
    def config(self) -> dict[str, Any]:
        return self.graph_set.variant.config

    def load(self) -> CachedModel:
        from ovbench.artifacts.loading import make_core
        from ovbench.artifacts.paged import PagedModel
        from ovbench.engines.openvino.decoders import PagedDecoder, StatefulDecoder

        graph_set, properties = self.graph_set, self.properties
        if graph_set.is_paged:
            paged = PagedModel(*graph_set.for_paging, properties)
            is_quantized = properties["KV_CACHE_PRECISION"].startswith("u")
            return CachedModel(PagedDecoder(paged, is_quantized=is_quantized), self.config)
        ir = graph_set.graph("stateful")
        compiled = make_core(graph_set.library).compile_model(ir.xml, "CPU", properties)
        return CachedModel(StatefulDecoder(compiled, ir), self.config)

    def load_for_batches(self) -> Any | None:
        from ovbench.artifacts.paged import PagedModel
        from ovbench.engines.language_model import LanguageModel
        from ovbench.engines.openvino.decoders import PagedBatches

        if not self.graph_set.is_paged:
            return None
        paged = PagedModel(*self.graph_set.for_paging, self.properties)
        return LanguageModel(PagedBatches(paged), self.config, self.folder)

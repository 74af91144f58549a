"""A variant with a kernel, as it is scored: through the graph and the cache of its export."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.inputs import prompt_inputs
from ovbench.engines.base import Logits
from ovbench.results.schema import Case


@dataclass(frozen=True)
class OpenVinoModel:
    case: Case
    graph_set: GraphSet
    trust_remote_code: bool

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

    def load_logits(self) -> tuple[Logits, str]:
        from ovbench.artifacts.loading import make_core
        from ovbench.artifacts.paged import PagedModel

        ir = self.graph_set.graph("stateful")
        if (
            paged := PagedModel(*self.graph_set.for_paging, self.properties)
            if self.graph_set.is_paged
            else None
        ):
            compiled = paged.compiled
        else:
            compiled = make_core(self.graph_set.library).compile_model(ir.xml, "CPU", self.properties)
            request = compiled.create_infer_request()

        def logits(tokens: np.ndarray) -> np.ndarray:
            if paged:
                paged.reset()
                return paged.feed(list(tokens)).reshape(*tokens.shape, -1)
            request.reset_state()
            return request.infer(prompt_inputs(ir.inputs, tokens), share_outputs=True)["logits"]

        return logits, compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def load_language_model(self) -> Any:
        from optimum.intel import OVModelForCausalLM
        from transformers import GenerationConfig

        from ovbench.artifacts.loading import make_core
        from ovbench.artifacts.paged import PagedModel
        from ovbench.engines.openvino.language_model import PagedLanguageModel
        from ovbench.models.architecture import load_config

        graph_set = self.graph_set
        config = load_config(self.folder, graph_set.variant.config, self.trust_remote_code)
        if graph_set.is_paged:
            model = PagedLanguageModel(config, PagedModel(*graph_set.for_paging, self.properties))
        else:
            graph = make_core(graph_set.library).read_model(graph_set.graph("stateful").xml)
            model = OVModelForCausalLM(graph, config, ov_config=self.properties, model_save_dir=self.folder)
        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

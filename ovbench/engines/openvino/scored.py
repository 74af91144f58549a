"""A variant with a kernel, as it is scored."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.engines.base import Logits
from ovbench.results.schema import Case
from ovbench.runtime.inputs import prompt_inputs
from ovbench.runtime.ir import IR
from ovbench.system.files import read_json_object


@dataclass(frozen=True)
class OpenVinoModel:
    case: Case
    folder: Path
    ir: IR
    library: Path | None
    trust_remote_code: bool

    def load_logits(self) -> tuple[Logits, str]:
        from ovbench.runtime.loading import make_core

        compiled = make_core(self.library).compile_model(self.ir.xml, "CPU", self._settings())
        request = compiled.create_infer_request()

        def logits(tokens: np.ndarray) -> np.ndarray:
            request.reset_state()
            if not self.case.kv_dtype or tokens.shape[1] < 2:
                return request.infer(prompt_inputs(self.ir.inputs, tokens), share_outputs=True)["logits"]
            # OpenVINO's first pass attends to its keys and values before they are rounded. Later ones do not.
            first = request.infer(prompt_inputs(self.ir.inputs, tokens[:, :1]))["logits"]
            later = request.infer(prompt_inputs(self.ir.inputs, tokens[:, 1:], past=1), share_outputs=True)
            return np.concatenate([first, later["logits"]], axis=1)

        return logits, compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def load_language_model(self) -> Any:
        from optimum.intel import OVModelForCausalLM
        from transformers import GenerationConfig

        from ovbench.models.architecture import load_config
        from ovbench.runtime.loading import make_core

        core = make_core(self.library)
        stored = read_json_object(self.folder / "config.json")
        config = load_config(self.folder, stored, self.trust_remote_code)
        model = OVModelForCausalLM(
            core.read_model(self.ir.xml), config, ov_config=self._settings(), model_save_dir=self.folder
        )
        model.extension_core = core  # It keeps the library loaded.
        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def _settings(self) -> dict[str, str]:
        precision = str(self.case.inference_precision)
        return json.loads(self.case.load_config or "{}") | {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": self.case.kv_dtype or precision,
            "INFERENCE_NUM_THREADS": str(self.case.threads),
        }

"""What can be scored: a variant with a kernel, or the checkpoint in PyTorch. Each loads in a child
process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.errors import Skipped
from ovbench.results.schema import Case
from ovbench.runtime.inputs import prompt_inputs
from ovbench.runtime.ir import IR
from ovbench.sources.source import Source

if TYPE_CHECKING:
    import numpy as np

Logits = Callable[["np.ndarray"], "np.ndarray"]  # Of every position, for a batch of tokens on an empty cache.


@dataclass(frozen=True)
class OpenVinoModel:
    case: Case
    folder: Path
    ir: IR
    library: Path | None

    def load_logits(self) -> tuple[Logits, str]:
        """Also the inference precision that was compiled."""
        from ovbench.runtime.loading import make_core

        compiled = make_core(self.library).compile_model(self.ir.xml, "CPU", self._settings())
        request = compiled.create_infer_request()

        def logits(tokens: np.ndarray) -> np.ndarray:
            request.reset_state()
            return request.infer(prompt_inputs(self.ir.inputs, tokens), share_outputs=True)["logits"]

        return logits, compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def load_language_model(self, trust_remote_code: bool) -> Any:
        from optimum.intel import OVModelForCausalLM
        from transformers import GenerationConfig

        from ovbench.files import read_json_object
        from ovbench.runtime.loading import make_core
        from ovbench.sources.architecture import load_config

        core = make_core(self.library)
        config = load_config(self.folder, read_json_object(self.folder / "config.json"), trust_remote_code)
        model = OVModelForCausalLM(
            core.read_model(self.ir.xml), config, ov_config=self._settings(), model_save_dir=self.folder
        )
        model.extension_core = core  # It keeps the library loaded.
        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def _settings(self) -> dict[str, str]:
        precision = str(self.case.inference_precision)
        return {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": precision,
            "INFERENCE_NUM_THREADS": str(self.case.threads),
        }


@dataclass(frozen=True)
class TorchModel:
    case: Case
    source: Source
    trust_remote_code: bool

    @property
    def folder(self) -> Path:
        return self.source.checkpoint

    def load_logits(self) -> tuple[Logits, str]:
        import torch

        model = self.load_language_model(self.trust_remote_code)

        @torch.no_grad()
        def logits(tokens: np.ndarray) -> np.ndarray:
            return (
                model(torch.from_numpy(tokens).to(model.device), use_cache=False).logits.float().cpu().numpy()
            )

        return logits, str(self.case.inference_precision)

    def load_language_model(self, trust_remote_code: bool) -> Any:
        import torch

        from ovbench.sources.architecture import load_pretrained

        if self.case.device == "cuda" and not torch.cuda.is_available():
            raise Skipped("PyTorch finds no CUDA device. Use --device cpu.")
        source = self.source
        if source.is_quantized():
            raise Skipped("PyTorch cannot load this quantized checkpoint. Score its `keep` variant.")
        location = source.reference if source.revision else source.checkpoint
        precision = str(self.case.inference_precision)
        return load_pretrained(location, source.revision, source.config, precision, trust_remote_code).to(
            self.case.device
        )


Model = OpenVinoModel | TorchModel

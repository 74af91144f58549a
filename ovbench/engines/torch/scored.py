"""The checkpoint in PyTorch, as it is scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.engines.base import Logits
from ovbench.models.source import Source
from ovbench.results.schema import Case
from ovbench.system.errors import Skipped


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

        model = self.load_language_model()

        @torch.no_grad()
        def logits(tokens: np.ndarray) -> np.ndarray:
            return (
                model(torch.from_numpy(tokens).to(model.device), use_cache=False).logits.float().cpu().numpy()
            )

        return logits, str(self.case.inference_precision)

    def load_language_model(self) -> Any:
        import torch

        from ovbench.models.architecture import load_pretrained

        if self.case.device == "cuda" and not torch.cuda.is_available():
            raise Skipped("PyTorch finds no CUDA device. Use --device cpu.")
        source = self.source
        if source.is_quantized():
            raise Skipped("PyTorch cannot load this quantized checkpoint. Score its `keep` variant.")
        location = source.reference if source.revision else source.checkpoint
        precision = str(self.case.inference_precision)
        model = load_pretrained(location, source.revision, source.config, precision, self.trust_remote_code)
        return model.to(self.case.device)

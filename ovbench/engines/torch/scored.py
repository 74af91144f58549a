"""The checkpoint in PyTorch, as it is scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.engines.decoding import CachedModel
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

    @property
    def config(self) -> dict[str, Any]:
        return self.source.config

    def load(self) -> CachedModel:
        from ovbench.engines.torch.decoder import TorchDecoder

        return CachedModel(
            TorchDecoder(self.load_for_batches(), str(self.case.inference_precision)), self.config
        )

    def load_for_batches(self) -> Any:
        import torch

        from ovbench.models.architecture import load_pretrained

        if self.case.device == "cuda" and not torch.cuda.is_available():
            raise Skipped("PyTorch finds no CUDA device. Use --device cpu.")
        source = self.source
        if source.is_quantized():
            raise Skipped("PyTorch cannot load this quantized checkpoint. Score its `keep` variant.")
        location, revision = source.for_transformers()
        precision = str(self.case.inference_precision)
        model = load_pretrained(str(location), revision, source.config, precision, self.trust_remote_code)
        return model.to(self.case.device)


class SourceModel(TorchModel):
    """In f32, whatever its size and however it is stored. Variants are held against it."""

    def load_for_batches(self) -> Any:
        from ovbench.models.streamed import StreamedModel

        return StreamedModel(self.source, self.trust_remote_code, keeps_blocks=True).module

"""The reference: the uncompressed model in PyTorch."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from ovbench.artifacts.artifact import Checkpoint
from ovbench.engines.base import Engine, Job, Scored, Setup
from ovbench.engines.torch.scored import TorchModel
from ovbench.engines.torch.setup import TorchMode, TorchSetup
from ovbench.results.schema import Case, Findings, Subject
from ovbench.system.gpu import gpu_cards
from ovbench.system.settings import Flag, Keyword, Settings, Several

_VARIANTS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}


class TorchSettings(Settings):
    device: Annotated[
        Several[Keyword[Literal["cpu", "cuda"]]],
        Flag("DEVICE,...", "cpu or cuda, for torch.", "devices", scores=True, needs_owner="--device cuda"),
    ] = ("cpu",)
    dtype: Annotated[
        Several[Keyword[Literal["f32", "f16", "bf16"]]] | None,
        Flag(
            "TYPE,...",
            "fp32, fp16 or bf16, for torch.  [default: fp16 on CUDA, else fp32]",
            scores=True,
            needs_owner="--dtype",
        ),
    ] = None
    attention: Annotated[
        Several[Keyword[Literal["eager", "sdpa", "flash_attention_2"]]] | None,
        Flag(
            "NAME,...",
            "eager, sdpa or flash_attention_2, for torch.  [default: the fastest]",
            needs_owner="--attention",
        ),
    ] = None
    torch_mode: Annotated[
        Several[Keyword[TorchMode]] | None,
        Flag("MODE,...", "dynamic, static or compiled.  [default: the fastest]", needs_owner="--torch-mode"),
    ] = None


class Torch(Engine[Checkpoint]):
    name = "torch"
    settings_type = TorchSettings
    settings: TorchSettings
    runs = Checkpoint

    def variations(self, asked: Case, artifact: Checkpoint) -> Iterator[dict[str, Any]]:
        """--dtype, else the float types that --recipe names, else what the device is usually given."""
        settings = self.settings
        named = [precision for precision, name in _VARIANTS.items() if name in artifact.recipes]
        methods = itertools.product(settings.attention or [None], settings.torch_mode or [None])
        for device, (attention, mode) in itertools.product(settings.device, methods):
            keys = {"device": device}
            timing = {"hint": "latency", "attention": attention, "torch_mode": mode} if asked.workload else {}
            for precision in settings.dtype or named or ["f16" if device == "cuda" else "f32"]:
                yield keys | timing | {"variant": _VARIANTS[precision], "inference_precision": precision}
            simulated = (name for name in artifact.unmeasured if name not in _VARIANTS.values())
            yield from (keys | timing | {"variant": name} for name in simulated if asked.workload)

    def refusal(self, case: Case, artifact: Checkpoint) -> str | None:
        if case.variant not in _VARIANTS.values() or (artifact.source and artifact.source.is_quantized()):
            return "PyTorch would only simulate its quantization, at float speed. Use an OpenVINO engine."
        return None

    def machine_refusal(self, case: Case) -> str | None:
        lacks_gpu = case.device == "cuda" and not gpu_cards()
        return "It needs a CUDA GPU, and this machine has none." if lacks_gpu else None

    def subject(self, case: Case, artifact: Checkpoint) -> Subject:
        if self.refusal(case, artifact):  # Its hash may take a download.
            return Subject(path="", fingerprint="", synthetic=artifact.synthetic)
        bits = 32 if case.inference_precision == "f32" else 16
        return artifact.subject().model_copy(update={"weight_bits": bits})

    def set_up(self, job: Job[Checkpoint]) -> Setup[Checkpoint]:
        return TorchSetup(job)

    def scored(self, job: Job[Checkpoint]) -> tuple[Scored, Findings]:
        assert job.artifact.source
        model = TorchModel(job.case, job.artifact.source, job.workspace.trust_remote_code)
        return model, Findings(case=job.case)

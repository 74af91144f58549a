"""The result file: one case, its raw samples, and what really ran."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ovbench.machine import Machine

SCHEMA_VERSION = 1

Status = Literal["ok", "failed", "skipped", "planned"]
Phase = Literal["step", "prefill", "decode"]


class Case(BaseModel):
    """What was asked for, corrected to what the runtime reported. Two rows are paired only when all
    of this matches, apart from `variant` and `kernel`."""

    model_config = ConfigDict(frozen=True)

    model: str
    variant: str
    engine: str
    kernel: str = "stock"
    device: str = "cpu"
    workload: str | None = None  # None for a case that scores quality.
    batch: int | None = None
    context: int | None = None
    new_tokens: int | None = None
    kv_dtype: str | None = None
    inference_precision: str | None = None
    threads: int | None = None
    hint: str | None = None
    streams: int | None = None
    data_shape: str | None = None
    load_config: str | None = None  # The user's settings, as JSON.
    extra_args: tuple[str, ...] = ()

    def without_variant(self) -> "Case":
        return self.model_copy(update={"variant": "", "kernel": ""})


class Subject(BaseModel):
    """The weights that ran."""

    path: str
    fingerprint: str
    synthetic: bool = False
    stand_in_for: str | None = None  # The architecture that a Llama-style card imitates.
    weight_bytes: int | None = None
    weight_bits: float | None = None
    sparsity: float | None = None
    int8_activation_share: float | None = None


class Samples(BaseModel):
    """One phase in one round."""

    latencies_ms: list[float] = Field(
        min_length=1
    )  # benchmark_app prints only the median of a repeated shape.
    passes: int
    tokens_per_s: float


class Round(BaseModel):
    phases: dict[Phase, Samples]
    peak_rss_mb: float | None = None
    log: str = ""


class Executed(BaseModel):
    properties: dict[str, Any] = {}
    linear_kernels: dict[str, float] = {}  # Share of the linear weights, by kernel.
    int8_share: float | None = None
    fused_attention: bool | None = None
    sparse_decompression: str | None = None


class Quality(BaseModel):
    perplexity: float
    window_losses: list[float]
    text: str
    text_sha256: str
    window: int

    @property
    def protocol(self) -> tuple[str, int, int]:
        """Scores are comparable only when this is equal."""
        return (self.text_sha256, self.window, len(self.window_losses))


class Result(BaseModel):
    schema_version: int = SCHEMA_VERSION
    run: str  # Rounds with the same index in one run are pairs.
    created: str
    case: Case
    subject: Subject
    machine: Machine
    status: Status = "ok"
    reason: str | None = None
    baseline: str | None = None  # As --baseline named it.
    rounds: list[Round] = []
    executed: Executed = Executed()
    quality: Quality | None = None
    notes: list[str] = []
    failure_log: str | None = None
    script: str | None = None  # The file beside this one.

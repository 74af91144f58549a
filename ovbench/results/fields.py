"""A row: one phase of one case. It is a flat dictionary only at the API and in files."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from ovbench.results.schema import on_kernel

Keys = dict[str, Any]  # Some of a row's.
_Value = TypeVar("_Value")


class Field(NamedTuple):
    type: type
    meaning: str
    unit: str  # It decides how a table writes the value.
    label: str  # Of its column, if a table shows it.


def _key(meaning: str, unit: str = "", label: str = "", default: str | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"described": (meaning, unit, label)})


@dataclass(kw_only=True)
class Row:
    """A value that is not known is None."""

    model: str = _key("the model's name", default="")
    variant: str = _key("the name of its weights, usually their recipe's", default="")
    engine: str = _key("what ran it", default="")
    kernel: str = _key("whose kernel ran the linear layers", default="stock")
    device: str | None = _key("cpu, cuda, or remote for an endpoint")
    workload: str | None = _key("what was timed")
    batch: int | None = _key("sequences at once")
    context: int | None = _key("the prompt, or the cache with the new token", "tokens")
    new_tokens: int | None = _key("what was generated", "tokens")
    kv_dtype: str | None = _key("the cache's type")
    inference_precision: str | None = _key("the type of the float arithmetic")
    threads: int | None = _key("the threads that ran")
    sockets: int | None = _key("the sockets that it was pinned to")
    hint: str | None = _key("OpenVINO's performance hint")
    streams: int | None = _key("requests side by side")
    data_shape: str | None = _key("the user's shape template")
    load_config: str | None = _key("the user's OpenVINO properties, as JSON")
    extra_args: str | None = _key("the user's flags for benchmark_app")
    attention: str | None = _key("PyTorch's attention")
    torch_mode: str | None = _key("PyTorch's cache and compiling")
    machine: str | None = _key("the CPU")
    phase: str | None = _key(
        "step, prefill, decode or serve, or quality for a score that has no timing beside it"
    )
    status: str = _key("ok, failed, skipped or planned. A case that is not ok is one row", default="ok")
    reason: str | None = _key("why it is not ok")
    latency_ms: float | None = _key(
        "the median time of a token, of a prompt in prefill, or of a request in serve", "ms", "latency ms"
    )
    tokens_per_s: float | None = _key(
        "across the batch, at the median pass. In serve, all generated tokens", "1/s", "tokens/s"
    )
    rounds: int | None = _key("how often it was loaded and timed")
    baseline: str | None = _key("the variant that the speed-up is against")
    speedup: float | None = _key("the baseline's time over this one's", "ratio", "speed-up")
    speedup_low: float | None = _key("the low end of its 95% interval", "ratio")
    speedup_high: float | None = _key("the high end of its 95% interval", "ratio")
    paired: bool | None = _key("whether both were timed in one run")
    int8_share: float | None = _key("of the linear weights, those multiplied in int8", "share", "int8 math")
    sparse_decompression: str | None = _key("whether OpenVINO used the zeros, and why not")
    perplexity: float | None = _key("how badly it predicts the scored text")
    perplexity_low: float | None = _key("the low end of its 95% interval")
    perplexity_high: float | None = _key("the high end of its 95% interval")
    reference_perplexity: float | None = _key("the source's perplexity")
    perplexity_increase: float | None = _key("over the source's perplexity. 0.05 is 5%", "change", "increase")
    degraded: bool | None = _key("whether a score, as measured, is past its limit")
    kl_divergence: float | None = _key("from the source, for a token", "nats", "KL divergence")
    kl_divergence_low: float | None = _key("the low end of its 95% interval", "nats")
    kl_divergence_high: float | None = _key("the high end of its 95% interval", "nats")
    top_token_agreement: float | None = _key(
        "how often it picks the same token as the source", "share", "same top token"
    )
    top_token_agreement_low: float | None = _key("the low end of its 95% interval", "share")
    top_token_agreement_high: float | None = _key("the high end of its 95% interval", "share")
    text: str | None = _key("the scored text's name")
    text_sha256: str | None = _key("the scored text's hash")
    window: int | None = _key("the length of a scored window", "tokens")
    windows: int | None = _key("the number of scored windows")
    samples: list[Keys] | None = _key(
        "always None: continuations quote the text, so only the terminal gets them"
    )
    task: str | None = _key("lm-eval's task")
    metric: str | None = _key("the task's metric")
    score: float | None = _key("the task's score", "", "score")
    score_error: float | None = _key("the score's standard error", "margin", "error")
    score_recovered: float | None = _key("the score over the source's", "fine share", "recovered")
    task_settings: str | None = _key("what must be equal for two scores to compare")
    task_scores: dict[str, float] | None = _key("beside a timing, each task's first metric")
    synthetic: bool | None = _key("whether the weights are random")
    sparsity: float | None = _key("zeros among the blocks' linear weights", "share", "zeros")
    weight_bytes: int | None = _key("the weights that were loaded", "bytes", "size")
    weight_bits: float | None = _key("for a linear weight", "bits")
    peak_rss_mb: float | None = _key(
        "the most memory of the timed process, without weights that lie idle. A MB is a million bytes",
        "MB",
        "memory",
    )
    script: str | None = _key("the path of its script")
    fps: float | None = _key("as a benchmark_app log printed it", "1/s", "FPS")
    count: int | None = _key("the iterations in a benchmark_app log")
    run: str | None = _key("the run's id")
    notes: str | None = _key("anything else to know")
    method_notes: str | None = _key("those of the notes that only say how it ran")
    warnings: str | None = _key("what disturbed the timing")
    ttft_ms: float | None = _key("the time to the first token", "ms")
    p50_ms: float | None = _key("percentile 50 of all passes", "ms", "p50 ms")
    p90_ms: float | None = _key("percentile 90 of all passes", "ms", "p90 ms")
    p99_ms: float | None = _key("percentile 99 of all passes", "ms", "p99 ms")
    load_ms: float | None = _key("the time to read the model, from the page cache", "long ms", "load s")
    compile_ms: float | None = _key("the time to compile the model", "long ms", "compile s")
    handover_ms: float | None = _key("handing a hybrid's cache over", "ms")
    bandwidth_gb_s: float | None = _key("what the memory delivers", "GB/s")
    bandwidth_share: float | None = _key(
        "how much of the memory's speed decoding used", "share", "of bandwidth"
    )
    joules_per_token: float | None = _key("of the CPU packages or the GPU", "J", "J/token")
    gpu: str | None = _key("the GPU's name")
    gpu_driver: str | None = _key("the GPU's driver")
    peak_gpu_allocated_mb: float | None = _key("the most GPU memory in tensors", "MB")
    peak_gpu_reserved_mb: float | None = _key("the most that PyTorch held", "MB", "GPU memory")
    gpu_reference: str | None = _key("the GPU row of the same work")
    gpu_ratio: float | None = _key("the GPU row's tokens a second over this row's", "ratio", "GPU over CPU")
    cause: str | None = _key("the class of a failure")
    cpus: str | None = _key("the CPUs that it was pinned to")
    numa_nodes: str | None = _key("the memory nodes that it was pinned to")
    project: str | None = _key("a sweep's project")
    label: str | None = _key("a sweep's run")
    builds: str | None = _key("in a dry run, what the case builds")
    build_bytes: int | None = _key("the size of what a planned case builds", "bytes")
    result: str | None = _key("the path of its file")
    tool: str | None = _key("the tool that measured it")
    tool_version: str | None = _key("that tool's version")
    duration_ms: float | None = _key("the duration in a benchmark_app log", "ms")
    average_ms: float | None = _key("the average in a benchmark_app log", "ms")
    min_ms: float | None = _key("the min in a benchmark_app log", "ms")
    max_ms: float | None = _key("the max in a benchmark_app log", "ms")
    shape_groups: list[Keys] | None = _key("the latencies in a benchmark_app log, for each group of shapes")
    cost_per_million_tokens: float | None = _key("at the --price of an hour", "money", "cost of 1M")
    mean_tokens_per_s: float | None = _key("in decoding, over all tokens, the slow ones too", "1/s")
    recipe_changes: str | None = _key("its settings that differ from the built-in recipe of its name")
    checksum: str | None = _key("of the variant's weights")
    windows_start_with_bos: bool | None = _key("whether each scored window began with the BOS token")
    schedule: str | None = _key("turns or rounds")
    verdict: str | None = _key("faster, slower, the same within 2%, or not resolved")
    seconds_to_resolve: float | None = _key("the timing that would resolve it", "s")
    cut_short: bool | None = _key("whether Ctrl-C ended its timing early")
    baseline_engine: str | None = _key("the engine that ran the baseline")
    kernel_path: str | None = _key("the instruction set that ovbench's kernel ran with")
    engine_version: str | None = _key("llama.cpp's or GenAI's version")
    engine_isa: str | None = _key("the instruction sets that llama.cpp was built with")
    perplexity_increase_low: float | None = _key(
        "the low end of its 95% interval, paired over windows", "change"
    )
    perplexity_increase_high: float | None = _key("the high end", "change")
    scored_tokens: int | None = _key("the tokens that the perplexity is of")
    chat: bool | None = _key("whether the scored tokens are the assistant's, after the chat template")
    users: int | None = _key(
        "the requests that were kept in flight, or with a think time the people", "count", "users"
    )
    rate: float | None = _key("the requests that were to arrive", "1/s", "rate")
    prompts: str | None = _key("the file of the requests, and its hash")
    slo: str | None = _key("the latency objective")
    prefix_caching: bool | None = _key("whether requests could share their cache")
    cache_size: float | None = _key("the KV cache, as --cache-size gave it", "GB")
    batched_tokens: int | None = _key("the most of one pass, as --batched-tokens gave it", "tokens")
    requests: int | None = _key("the requests that were counted", "count", "requests")
    failed_requests: int | None = _key("the counted requests that failed or were dropped", "count", "failed")
    preempted_requests: int | None = _key(
        "the requests that had to wait for room in the cache", "count", "preempted"
    )
    requests_per_s: float | None = _key("the requests that came each second", "1/s")
    prompt_tokens: float | None = _key("the mean length of the requests' prompts", "tokens")
    output_tokens: float | None = _key("the mean length of their answers", "tokens")
    ttft_p99_ms: float | None = _key("percentile 99 of the time to the first token", "ms")
    tpot_ms: float | None = _key("the median time for each later token", "ms")
    tpot_p99_ms: float | None = _key("percentile 99 of the time for each later token", "ms")
    goodput: float | None = _key("the requests a second that kept the SLO", "1/s", "goodput")
    slo_met: bool | None = _key("whether both percentiles kept the SLO, and no request failed")
    capacity: int | None = _key("the most users that kept the SLO", "count", "capacity")
    capacity_broken_at: int | None = _key("the fewest users that broke the SLO", "count")
    active_weight_bytes: int | None = _key("of a mixture of experts, what one token reads", "bytes", "active")
    imatrix: bool | None = _key("whether llama.cpp quantized it with an importance matrix")
    has_tokenizer: bool | None = _key("whether a GGUF file holds one, without which it cannot be deployed")
    other_settings: str | None = _key("those of an engine or workload that have no key here")
    bits_per_byte: float | None = _key(
        "the loss on the scored text, which any tokenizers can share", "", "bits a byte"
    )
    planned_windows: int | None = _key("where scoring stopped early, the windows that it was spread over")
    reference_model: str | None = _key("what the quality is held against, unless that is its own source")
    token_ratio: float | None = _key(
        "its tokens for each of the reference model's, where their tokenizers differ"
    )
    estimated_tokens_per_s: float | None = _key(
        "of a planned row, the decoding that the probe foresees", "1/s"
    )
    estimated_ttft_ms: float | None = _key("of a planned row, the time to the first token", "ms")
    estimated_memory_mb: float | None = _key("of a planned row, the memory", "MB")
    estimated_disk_mb: float | None = _key("of a planned row, the disk", "MB")
    estimated_seconds: float | None = _key("of a planned row, the time to build it")
    within_budget: bool | None = _key(
        "whether every interval is within its limit. None where that is not known"
    )
    budget_checks: list[Keys] | None = _key("each score that has a limit, with its interval and that limit")
    by_text: dict[str, Keys] | None = _key(
        "the increase in perplexity and the KL divergence of each kind of text"
    )
    kl_by_position: list[Keys] | None = _key("the KL divergence of the tokens in each range of positions")
    flips: float | None = _key(
        "the questions that changed between right and wrong. Beside a timing, the most of any task",
        "fine share",
        "flips",
    )
    flips_low: float | None = _key("the low end of its 95% interval", "fine share")
    flips_high: float | None = _key("the high end", "fine share")
    flips_to_wrong: float | None = _key(
        "the questions that only the source has right", "fine share", "to wrong"
    )
    flips_to_right: float | None = _key(
        "the questions that only the source has wrong", "fine share", "to right"
    )
    score_drop: float | None = _key("flips_to_wrong less flips_to_right", "change", "drop")
    score_drop_low: float | None = _key("the low end of its 95% interval, paired over questions", "change")
    score_drop_high: float | None = _key("the high end", "change")
    answers: int | None = _key("the greedy answers that were held against the source's", "count", "answers")
    same_answers: int | None = _key("the answers that equal the source's", "count", "the same")
    looping_answers: int | None = _key("the answers that loop, where the source's does not", "count", "loop")
    unended_answers: int | None = _key(
        "the answers that do not end, where the source's does", "count", "never end"
    )
    broken_json_answers: int | None = _key(
        "the answers without the valid JSON or tool call of the source's", "count", "broken JSON"
    )
    short_requests: int | None = _key(
        "the requests that got fewer tokens than they asked for", "count", "short"
    )
    cache_tokens: int | None = _key("the room in the KV cache of a load", "tokens")
    think_time: float | None = _key("the mean pause of a user after an answer", "s")
    target_users: int | None = _key("the users that are to be served", "count")
    machines: int | None = _key("the machines of this kind that keep the SLO for target_users", "count")
    machines_low: int | None = _key("the low end of its interval. None where no load broke the SLO", "count")
    machines_high: int | None = _key("the high end", "count")
    draft: str | None = _key("what guessed its tokens: lookup, a small model, or off where auto chose none")
    draft_tokens: int | None = _key("the guesses for each pass", "count", "guesses")
    tokens_per_pass: float | None = _key(
        "what a pass gave each sequence, on real prompts", "", "tokens a pass"
    )
    draft_speedup: float | None = _key("the gain over the same variant without a draft", "ratio")
    draft_speedup_low: float | None = _key("the low end of its 95% interval", "ratio")
    draft_speedup_high: float | None = _key("the high end", "ratio")
    cost_per_month: float | None = _key("of those machines, at the --price of an hour", "money")
    created: str | None = _key("when it was measured, in UTC")
    versions: str | None = _key("the versions of ovbench and its main libraries")

    @property
    def is_baseline(self) -> bool:
        return on_kernel(self.variant, self.kernel) == self.baseline and not self.draft

    def get(self, key: str) -> Any:
        """For a key that the user or a table names."""
        return getattr(self, key)

    def flat(self) -> Keys:
        return {key: getattr(self, key) for key in FIELDS}


def known(value: _Value | None) -> _Value:
    """A value of a row that was chosen for having it."""
    assert value is not None
    return value


def _plain_type(annotation: Any) -> type:
    first, *_ = get_args(annotation) or [annotation]
    return get_origin(first) or first


FIELDS = {
    field.name: Field(_plain_type(field.type), *field.metadata["described"])
    for field in dataclasses.fields(Row)
}

"""The keys of a row, in their order. A value that is not known is None."""

from typing import Any, NamedTuple

Row = dict[str, Any]


class Field(NamedTuple):
    type: type
    meaning: str
    unit: str = ""  # It decides how a table writes the value.
    label: str = ""  # Of its column, if a table shows it.


def _with_interval(key: str, field: Field) -> dict[str, Field]:
    ends = {f"{key}_{end}": f"the {end} end of its 95% interval" for end in ("low", "high")}
    return {key: field} | {name: Field(float, meaning, field.unit) for name, meaning in ends.items()}


FIELDS = {
    "model": Field(str, "the model's name"),
    "variant": Field(str, "the name of its weights, usually their recipe's"),
    "engine": Field(str, "what ran it"),
    "kernel": Field(str, "whose kernel ran the linear layers"),
    "device": Field(str, "cpu or cuda"),
    "workload": Field(str, "what was timed"),
    "batch": Field(int, "sequences at once"),
    "context": Field(int, "the prompt, or the cache with the new token", "tokens"),
    "new_tokens": Field(int, "what was generated", "tokens"),
    "kv_dtype": Field(str, "the cache's type"),
    "inference_precision": Field(str, "the type of the float arithmetic"),
    "threads": Field(int, "the threads that ran"),
    "sockets": Field(int, "the sockets that it was pinned to"),
    "hint": Field(str, "OpenVINO's performance hint"),
    "streams": Field(int, "requests side by side"),
    "data_shape": Field(str, "the user's shape template"),
    "load_config": Field(str, "the user's OpenVINO properties, as JSON"),
    "extra_args": Field(str, "the user's flags for benchmark_app"),
    "attention": Field(str, "PyTorch's attention"),
    "torch_mode": Field(str, "PyTorch's cache and compiling"),
    "machine": Field(str, "the CPU"),
    "phase": Field(str, "step, prefill, decode or quality"),
    "status": Field(str, "ok, failed, skipped or planned"),
    "reason": Field(str, "why it is not ok"),
    "latency_ms": Field(float, "the median pass", "ms", "latency ms"),
    "tokens_per_s": Field(float, "across the batch, at the median pass", "1/s", "tokens/s"),
    "rounds": Field(int, "how often it was loaded and timed"),
    "baseline": Field(str, "the variant that the speed-up is against"),
    **_with_interval("speedup", Field(float, "the baseline's time over this one's", "ratio", "speed-up")),
    "paired": Field(bool, "whether both were timed in one run"),
    "int8_share": Field(float, "of the linear weights, those multiplied in int8", "share", "int8 math"),
    "sparse_decompression": Field(str, "whether OpenVINO used the zeros, and why not"),
    **_with_interval("perplexity", Field(float, "on the scored text")),
    "reference_perplexity": Field(float, "the source's"),
    "perplexity_increase": Field(float, "over the source's", "change", "increase"),
    "degraded": Field(bool, "whether that is past the limit"),
    **_with_interval("kl_divergence", Field(float, "from the source, for a token", "nats", "KL divergence")),
    **_with_interval("top_token_agreement", Field(float, "with the source", "share", "same top token")),
    "text": Field(str, "the scored text's name"),
    "text_sha256": Field(str, "its hash"),
    "window": Field(int, "the length of a scored window", "tokens"),
    "windows": Field(int, "their number"),
    "samples": Field(list, "prompts, each with its greedy continuation"),
    "task": Field(str, "lm-eval's task"),
    "metric": Field(str, "its metric"),
    "score": Field(float, "its value", label="score"),
    "score_error": Field(float, "its standard error", "margin", "error"),
    "score_recovered": Field(float, "over the least compressed variant's", "fine share", "recovered"),
    "task_settings": Field(str, "what must be equal for two scores to compare"),
    "task_scores": Field(dict, "beside a timing, each task's first metric"),
    "synthetic": Field(bool, "whether the weights are random"),
    "sparsity": Field(float, "zeros among the blocks' linear weights", "share", "zeros"),
    "weight_bytes": Field(int, "the weights that were loaded", "bytes", "size"),
    "weight_bits": Field(float, "for a linear weight", "bits"),
    "peak_rss_mb": Field(float, "the most memory of the timed process", "MB", "memory"),
    "script": Field(str, "the path of its script"),
    "fps": Field(float, "as a benchmark_app log printed it", "1/s", "FPS"),
    "count": Field(int, "that log's iterations"),
    "run": Field(str, "the run's id"),
    "notes": Field(str, "anything else to know"),
    "warnings": Field(str, "what disturbed the timing"),
    "ttft_ms": Field(float, "the time to the first token", "ms"),
    **{f"p{n}_ms": Field(float, f"percentile {n} of all passes", "ms", f"p{n} ms") for n in (50, 90, 99)},
    "load_ms": Field(float, "reading the model", "long ms", "load s"),
    "compile_ms": Field(float, "compiling it", "long ms", "compile s"),
    "handover_ms": Field(float, "handing a hybrid's cache over", "ms"),
    "bandwidth_gb_s": Field(float, "what the memory delivers", "GB/s"),
    "bandwidth_share": Field(float, "how much of that decoding used", "share", "of bandwidth"),
    "joules_per_token": Field(float, "of the CPU packages or the GPU", "J", "J/token"),
    "gpu": Field(str, "the GPU's name"),
    "gpu_driver": Field(str, "its driver"),
    "peak_gpu_allocated_mb": Field(float, "the most GPU memory in tensors", "MB"),
    "peak_gpu_reserved_mb": Field(float, "the most that PyTorch held", "MB", "GPU memory"),
    "gpu_reference": Field(str, "the GPU row of the same work"),
    "gpu_ratio": Field(float, "its tokens a second over this row's", "ratio", "GPU over CPU"),
    "cause": Field(str, "the class of a failure"),
    "cpus": Field(str, "the CPUs that it was pinned to"),
    "numa_nodes": Field(str, "their memory nodes"),
    "project": Field(str, "a sweep's project"),
    "label": Field(str, "a sweep's run"),
    "builds": Field(str, "in a dry run, what the case builds"),
    "build_bytes": Field(int, "the size of that", "bytes"),
    "result": Field(str, "the path of its file"),
    "tool": Field(str, "who measured"),
    "tool_version": Field(str, "in which version"),
    **{
        f"{figure}_ms": Field(float, f"the {figure} in a benchmark_app log", "ms")
        for figure in ("duration", "average", "min", "max")
    },
    "shape_groups": Field(list, "that log's latencies for each group of shapes"),
    "cost_per_million_tokens": Field(float, "at the --price of an hour", "money", "cost of 1M"),
    "mean_tokens_per_s": Field(float, "in decoding, over all tokens, the slow ones too", "1/s"),
    "recipe_changes": Field(str, "its settings that differ from the built-in recipe of its name"),
    "checksum": Field(str, "of the variant's weights"),
    "windows_start_with_bos": Field(bool, "whether each scored window began with the BOS token"),
    "schedule": Field(str, "turns or rounds"),
    "verdict": Field(str, "faster, slower, the same within 2%, or not resolved"),
    "seconds_to_resolve": Field(float, "the timing that would resolve it", "s"),
    "cut_short": Field(bool, "whether Ctrl-C ended its timing early"),
    "baseline_engine": Field(str, "the engine that ran the baseline"),
    "kernel_path": Field(str, "the instruction set that ovbench's kernel ran with"),
    "engine_version": Field(str, "llama.cpp's version"),
    "engine_isa": Field(str, "the instruction sets and features that it was built with"),
}

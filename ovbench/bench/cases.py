"""From options to the list of cases."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ovbench.errors import InputError
from ovbench.files import read_json_object
from ovbench.machine import this_machine
from ovbench.options import FLOAT_NAMES, RunOptions
from ovbench.results.schema import Case
from ovbench.runtime.runnable import kernels_for
from ovbench.runtime.variant import Variant
from ovbench.sources.config import context_limit


def workloads(options: RunOptions) -> Iterator[dict[str, Any]]:
    """The keys of a case that say what is computed, which all engines share."""
    for workload, batch, context in itertools.product(options.workload, options.batch, options.context):
        for new_tokens in options.new_tokens if workload == "generate" else (None,):
            yield {"workload": workload, "batch": batch, "context": context, "new_tokens": new_tokens}


def openvino_cases(variant: Variant, options: RunOptions) -> list[Case]:
    """Flags win over the user's config file, as in benchmark_app, and the file over ovbench's defaults."""
    config = read_plugin_config(options.load_config) if options.load_config else {}
    precision = inference_precision(options)
    cache_types = options.kv_dtype or (
        config.get("KV_CACHE_PRECISION", "bf16" if precision == "bf16" else "f16"),
    )
    cases = []
    for streams in options.streams or (_count(config, "NUM_STREAMS"),):
        hint = (
            options.hint
            or config.get("PERFORMANCE_HINT", "throughput" if (streams or 1) > 1 else "latency").lower()
        )
        thread_counts = options.threads or (
            _count(config, "INFERENCE_NUM_THREADS") or this_machine().default_threads(hint),
        )
        for engine, work, kernel, cache_type, threads in itertools.product(
            options.openvino_engines,
            workloads(options),
            kernels_for(variant, options.kernel),
            cache_types,
            thread_counts,
        ):
            is_step = work["workload"] == "step"
            case = Case(
                model=variant.model,
                variant=variant.name,
                engine=engine,
                kernel=kernel,
                kv_dtype=None
                if is_step
                else cache_type,  # For `step`, the type of the graph's inputs decides.
                inference_precision=precision,
                threads=threads,
                hint=hint,
                streams=streams,
                data_shape=options.data_shape if is_step and engine == "benchmark_app" else None,
                load_config=json.dumps(config, sort_keys=True) if config else None,
                extra_args=options.benchmark_app_args if engine == "benchmark_app" else (),
                **work,
            )
            cases.append(case)
    return _on_sockets(dict.fromkeys(cases), options)


def _on_sockets(cases: Iterable[Case], options: RunOptions) -> list[Case]:
    return [
        case.model_copy(update={"sockets": sockets})
        for case in cases
        for sockets in options.sockets or (None,)
    ]


def inference_precision(options: RunOptions) -> str:
    config = read_plugin_config(options.load_config) if options.load_config else {}
    return options.inference_precision or config.get("INFERENCE_PRECISION_HINT", "f32")


def torch_cases(model: str, options: RunOptions) -> list[Case]:
    cases = [
        Case(
            model=model,
            variant=FLOAT_NAMES[precision],
            engine="torch",
            device=device,
            kv_dtype=precision,
            inference_precision=precision,
            threads=threads,
            hint="latency",
            attention=attention,
            torch_mode=mode,
            **work,
        )
        for work in workloads(options)
        for device in options.device
        for precision in options.torch_precisions(device)
        for threads in options.threads or [this_machine().default_threads("latency")]
        for attention in options.attention or (None,)
        for mode in options.torch_mode or (None,)
    ]
    return _on_sockets(cases, options)


def require_within_limit(config: dict[str, Any], model: str, context: int, new_tokens: int | None) -> None:
    limit = context_limit(config)
    fed_back = new_tokens - 1 if new_tokens else 0
    if limit and context + fed_back > limit:
        asked = f"--context {context}" + (f" with --new-tokens {new_tokens}" if new_tokens else "")
        remedy = (
            f"Use --context {limit - fed_back} or less" if limit - fed_back >= 2 else "Ask for fewer tokens"
        )
        raise InputError(f"{asked} is past the limit of {model}, {limit} tokens. {remedy}.")


def read_plugin_config(path: Path) -> dict[str, str]:
    content = read_json_object(path)
    settings = content.get("CPU")
    if not isinstance(settings, dict):
        raise InputError(
            f'{path} has no section "CPU", in capitals, so benchmark_app would ignore it. '
            'Write {"CPU": {"PROPERTY": "value"}}.'
        )
    for key, value in settings.items():
        if not isinstance(value, str | int | float):
            raise InputError(f"{path}: the value of {key} must be text or a number.")
    return {
        key: ("YES" if value else "NO") if isinstance(value, bool) else str(value)
        for key, value in settings.items()
    }


def _count(config: dict[str, str], key: str) -> int | None:
    value = config.get(key, "")
    return int(value) or None if value.isdecimal() else None

"""What the engines that run OpenVINO share: their settings, the cases that those make, and scoring."""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.graph_set import KERNELS, NEEDS, GraphSet
from ovbench.engines.base import CacheSettings, Engine, Job, Scored
from ovbench.engines.openvino.precision import AUTO, automatic_precision
from ovbench.engines.openvino.scored import OpenVinoModel
from ovbench.results.schema import Case, Executed, Findings, Kind
from ovbench.system.errors import InputError, Skipped
from ovbench.system.files import read_json_object
from ovbench.system.settings import Flag, Keyword, Processors, Several


class OpenVinoSettings(CacheSettings):
    kernel: Annotated[
        Several[Keyword[Literal["stock", "packed", "sparse"]]] | None,
        Flag(
            "KERNEL,...",
            "stock (OpenVINO's), packed (ours) or sparse (ours, skipping zeros).  "
            "[default: stock, and ours for a recipe that is made for it]",
            sweep="kernels",
            scores=True,
        ),
    ] = None
    inference_precision: Annotated[
        Keyword[Literal["auto", "f32", "f16", "bf16"]] | None,
        Flag(
            "TYPE",
            "auto (OpenVINO's choice), f32, f16 or bf16.  [default: auto, and f32 for step]",
            sweep=True,
            scores=True,
        ),
    ] = None
    int8_form: Annotated[
        Keyword[Literal["matmul", "convolution"]] | None,
        Flag(
            "FORM",
            "matmul or convolution, for int8 layers.  [default: convolution on CPUs with AVX2 alone]",
            scores=True,
        ),
    ] = None
    hint: Annotated[
        Keyword[Literal["latency", "throughput"]] | None,
        Flag("MODE", "latency or throughput.  [default: latency]"),
    ] = None
    streams: Annotated[
        Several[Processors] | None, Flag("N,...", "Requests that run side by side, for step.")
    ] = None
    load_config: Annotated[Path | None, Flag("FILE", "OpenVINO properties, as for benchmark_app.")] = None

    @functools.cached_property
    def plugin_config(self) -> dict[str, str]:
        return _read_plugin_config(self.load_config) if self.load_config else {}


class OpenVinoFamily(Engine[Variants]):
    settings_type = OpenVinoSettings
    settings: OpenVinoSettings

    def variations(self, asked: Case, artifact: Variants) -> Iterator[dict[str, Any]]:
        """Flags win over the user's config file, as in benchmark_app, and the file over our defaults."""
        settings, config = self.settings, self.settings.plugin_config
        usual = "f32" if asked.kind is Kind.STEP else AUTO  # The published figures for `step` are in f32.
        precision = settings.inference_precision or config.get("INFERENCE_PRECISION_HINT", usual)
        kernels = sorted(settings.kernel or artifact.usual_kernels, key=KERNELS.index)
        load_config = json.dumps(config, sort_keys=True) if config else None
        if not asked.workload:
            scored = {"engine": "openvino", "inference_precision": precision, "load_config": load_config}
            for kernel, named_cache in itertools.product(kernels, settings.kv_dtype or [None]):
                yield scored | {"kernel": kernel, "kv_dtype": named_cache}
            return
        usual_cache = config.get("KV_CACHE_PRECISION", "bf16" if precision == "bf16" else "f16")
        for streams, kernel, cache_type in itertools.product(
            settings.streams or [_count(config, "NUM_STREAMS")], kernels, settings.kv_dtype or [usual_cache]
        ):
            usual_hint = config.get("PERFORMANCE_HINT", "throughput" if (streams or 1) > 1 else "latency")
            yield {
                "kernel": kernel,
                "kv_dtype": None if asked.kind is Kind.STEP else cache_type,  # The graph's inputs decide.
                "inference_precision": precision,
                "threads": asked.threads or _count(config, "INFERENCE_NUM_THREADS"),
                "hint": settings.hint or usual_hint.lower(),
                "streams": streams,
                "load_config": load_config,
            }

    def settled(self, case: Case) -> Case:
        if case.inference_precision == AUTO:
            precision = automatic_precision()
            cache = (
                "bf16"
                if (precision, case.kv_dtype) == ("bf16", "f16") and not self._names_cache
                else case.kv_dtype
            )
            case = case.updated(inference_precision=precision, kv_dtype=cache)
        return super().settled(case)

    @property
    def _names_cache(self) -> bool:
        return bool(self.settings.kv_dtype or "KV_CACHE_PRECISION" in self.settings.plugin_config)

    def refusal(self, case: Case, artifact: Variants) -> str | None:
        if artifact.is_hybrid and case.kv_dtype == "u4":
            return "OpenVINO cannot hand over a u4 cache. Use --kv-dtype u8."
        return None if case.kernel in artifact.possible_kernels else NEEDS[case.kernel]

    def scoring_settings(self) -> object:
        return self.settings.int8_form

    def scored(self, job: Job[Variants]) -> tuple[Scored, Findings]:
        (variant,), workspace = job.artifact.parts, job.workspace
        graph_set = GraphSet.open(variant, job.case.kernel, self.settings.int8_form, workspace.graph_cache)
        graph = "paged" if graph_set.is_paged else "stateful"
        model = OpenVinoModel(job.case, graph_set)
        require_paged_cache(job.case)
        findings = Findings(
            case=job.case,
            notes=graph_set.notes(),
            executed=Executed(
                kernel_path=graph_set.kernel_path, properties=model.properties | {"graph": graph}
            ),
            weight_bytes=graph_set.graph("stateful").bin.stat().st_size,
        )
        return model, findings


def require_paged_cache(case: Case) -> None:
    cache, floats = case.kv_dtype, case.inference_precision
    if cache in ("f32", "bf16") and cache != floats:
        raise Skipped(f"GenAI has no {cache} cache beside {floats}. Use --kv-dtype {floats} or u8.")


def _read_plugin_config(path: Path) -> dict[str, str]:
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

"""OpenVINO's benchmark_app as an engine: its own settings, and the cases that they make."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any

from ovbench.engines.base import Candidate, Job, Setup
from ovbench.engines.benchmark_app.extra_args import split_flags
from ovbench.engines.benchmark_app.setup import BenchmarkAppSetup
from ovbench.engines.openvino.family import OpenVinoFamily, OpenVinoSettings
from ovbench.engines.shapes import parse_template, step_group
from ovbench.errors import InputError
from ovbench.results.schema import Case
from ovbench.runtime.inputs import Pass
from ovbench.settings import Flag


class BenchmarkAppSettings(OpenVinoSettings):
    data_shape: Annotated[
        str | None,
        Flag(
            "TEMPLATE",
            "Shapes for step: 'past_key_values.*.key[{batch},32,{past},128]'.",
            needs_engine="--data-shape",
        ),
    ] = None
    benchmark_app_args: Annotated[tuple[str, ...], Flag("--", "", needs_engine="What follows `--`")] = ()


class BenchmarkApp(OpenVinoFamily):
    name = "benchmark_app"
    settings_type = BenchmarkAppSettings
    settings: BenchmarkAppSettings

    def require_workloads(self, workloads: Collection[str]) -> None:
        split_flags(self.settings.benchmark_app_args)
        if self.settings.data_shape:
            if "step" not in workloads:
                raise InputError("--data-shape describes one pass, so it applies to --workload step only.")
            parse_template(self.settings.data_shape, Pass(1, 1, 1))

    def variations(self, asked: Case, candidate: Candidate) -> Iterator[dict[str, Any]]:
        specific: dict[str, Any] = {"extra_args": self.settings.benchmark_app_args} if asked.workload else {}
        if asked.workload == "step" and (template := self.settings.data_shape):
            specific["data_shape"] = template
            if candidate.variants and not (ir := candidate.variants[-1].ir).stateful:
                assert asked.batch and asked.context
                forward = step_group(ir, asked.batch, asked.context, template).forward
                specific |= {"batch": forward.batch, "context": forward.past + forward.tokens}
        return (shared | specific for shared in super().variations(asked, candidate))

    def set_up(self, job: Job) -> Setup:
        return BenchmarkAppSetup(job, self.settings.int8_form)

"""OpenVINO's benchmark_app as an engine: its own settings, and the cases that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.inputs import Pass
from ovbench.engines.base import Job, Setup
from ovbench.engines.benchmark_app.extra_args import split_flags
from ovbench.engines.benchmark_app.setup import BenchmarkAppSetup
from ovbench.engines.benchmark_app.shapes import parse_template, step_group
from ovbench.engines.openvino.family import OpenVinoFamily, OpenVinoSettings
from ovbench.results.schema import Case, Kind
from ovbench.system.settings import Flag


class BenchmarkAppSettings(OpenVinoSettings):
    data_shape: Annotated[
        str | None,
        Flag(
            "TEMPLATE",
            "Shapes for step: 'past_key_values.*.key[{batch},32,{past},128]'.",
            needs_owner="--data-shape",
        ),
    ] = None
    benchmark_app_args: Annotated[tuple[str, ...], Flag("--", "", needs_owner="What follows `--`")] = ()


class BenchmarkApp(OpenVinoFamily):
    name = "benchmark_app"
    settings_type = BenchmarkAppSettings
    settings: BenchmarkAppSettings
    kinds = (Kind.STEP,)
    asked_by = "--workload step"
    withdrawn: ClassVar = {
        Kind.GENERATION: "benchmark_app no longer times `generate`, as no deployment runs that way. "
        "Leave out the engine, and GenAI times it as an export runs."
    }

    def require_settings(self) -> None:
        split_flags(self.settings.benchmark_app_args)
        parse_template(self.settings.data_shape or "", Pass(1, 1, 1))

    def variations(self, asked: Case, artifact: Variants) -> Iterator[dict[str, Any]]:
        specific: dict[str, Any] = {"extra_args": self.settings.benchmark_app_args} if asked.workload else {}
        if asked.kind is Kind.STEP and (template := self.settings.data_shape):
            specific["data_shape"] = template
            if artifact.parts and not (ir := artifact.parts[-1].ir).stateful:
                assert asked.batch and asked.context
                forward = step_group(ir, asked.batch, asked.context, template).forward
                specific |= {"batch": forward.batch, "context": forward.past + forward.tokens}
        return (shared | specific for shared in super().variations(asked, artifact))

    def set_up(self, job: Job[Variants]) -> Setup[Variants]:
        return BenchmarkAppSetup(job, self.settings.int8_form)

"""Times one round of a workload in OpenVINO, and prints it as a line of JSON."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import openvino as ov

from ovbench.artifacts.loading import make_core
from ovbench.engines.looping import Loop
from ovbench.engines.openvino.generator import Loaded, OpenVinoGenerator, StepRepeater
from ovbench.engines.program import asked_work, program_parser, serve_or_print
from ovbench.results.schema import Kind
from ovbench.system.energy import cpu_meter
from ovbench.system.files import read_json_object


def load(arguments: argparse.Namespace) -> Loop:
    core, config = make_core(arguments.extension), read_json_object(arguments.config)["CPU"]
    model = Loaded.from_file(core, arguments.model, config)
    prefiller = Loaded.from_file(core, arguments.prefill_model, config) if arguments.prefill_model else None
    generator, loaded = OpenVinoGenerator(model, prefiller), [model, prefiller] if prefiller else [model]

    def describe() -> dict[str, Any]:
        return {
            "handover_ms": statistics.median(generator.handovers_ms[1:] or [0]) or None,
            "load_ms": sum(part.load_ms for part in loaded),
            "compile_ms": sum(part.compile_ms for part in loaded),
            "properties": _properties(model.compiled),
        }

    timed = StepRepeater(model) if arguments.workload is Kind.STEP else generator
    loop = Loop(timed, *asked_work(arguments, arguments.vocabulary), describe, cpu_meter())
    loop.dump_graph = lambda xml: ov.serialize(model.compiled.get_runtime_model(), xml)
    return loop


def _properties(compiled: Any) -> dict[str, str]:
    def as_text(value: Any) -> str:
        return value.get_type_name() if isinstance(value, ov.Type) else str(value)

    names = (name for name in compiled.get_property("SUPPORTED_PROPERTIES") if name != "SUPPORTED_PROPERTIES")
    return {name: as_text(compiled.get_property(name)) for name in names}


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--prefill-model", type=Path, help="Runs the prompt, and hands its cache over.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--extension", type=Path)
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()

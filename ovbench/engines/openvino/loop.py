"""Times one round of a workload in OpenVINO, and prints it as a line of JSON. Scripts run this module."""

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbench.engines.looping import Loop, loop_parser, serve_or_print
from ovbench.engines.openvino.generator import Loaded, OpenVinoGenerator
from ovbench.engines.workloads import random_prompt
from ovbench.runtime.inputs import Pass, input_shape, input_values
from ovbench.runtime.loading import make_core
from ovbench.system.energy import cpu_meter
from ovbench.system.files import read_json_object


def load(arguments: argparse.Namespace) -> Loop:
    core, config = make_core(arguments.extension), read_json_object(arguments.config)["CPU"]
    model = Loaded.from_file(core, arguments.model, config)
    prefiller = Loaded.from_file(core, arguments.prefill_model, config) if arguments.prefill_model else None
    prompt = random_prompt(arguments.vocabulary, arguments.batch, arguments.context)
    generator, loaded = OpenVinoGenerator(model, prefiller), [model, prefiller] if prefiller else [model]

    def report() -> dict[str, Any]:
        return {
            "tokens": np.stack(generator.longest, axis=1).tolist() if generator.longest else None,
            "handover_ms": statistics.median(generator.handovers_ms[1:] or [0]) or None,
            "load_ms": sum(part.load_ms for part in loaded),
            "compile_ms": sum(part.compile_ms for part in loaded),
            "properties": _properties(model.compiled),
        }

    loop = Loop(
        report, cpu_meter(), dump_graph=lambda xml: ov.serialize(model.compiled.get_runtime_model(), xml)
    )
    if arguments.workload == "generate":
        return loop.generating(generator, prompt, arguments.new_tokens, rewinds=arguments.rewind)
    forward = Pass(arguments.batch, 1, arguments.context - 1)
    for port in model.ir.inputs:
        values = input_values(port, input_shape(port, forward), prompt[:, -1:], forward.past)
        model.request.set_tensor(port.name, ov.Tensor(values))
    step = functools.partial(model.request.infer, share_outputs=True)
    return loop.stepping(step, lambda: None)


def _properties(compiled: Any) -> dict[str, str]:
    def as_text(value: Any) -> str:
        return value.get_type_name() if isinstance(value, ov.Type) else str(value)

    names = (name for name in compiled.get_property("SUPPORTED_PROPERTIES") if name != "SUPPORTED_PROPERTIES")
    return {name: as_text(compiled.get_property(name)) for name in names}


def main() -> None:
    parser = loop_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--prefill-model", type=Path, help="Runs the prompt, and hands its cache over.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--vocabulary", type=int, required=True)
    parser.add_argument("--extension", type=Path)
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()

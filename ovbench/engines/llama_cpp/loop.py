"""Times one round of a workload in llama.cpp, and prints it as a line of JSON. Scripts run this module."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.engines.llama_cpp.attention import flash_speedups
from ovbench.engines.llama_cpp.generator import LlamaGenerator, Shape
from ovbench.engines.looping import Loop, loop_parser, serve_or_print
from ovbench.engines.workloads import random_prompt
from ovbench.errors import OvbenchError
from ovbench.runtime.llama import library
from ovbench.system.energy import cpu_meter


def load(arguments: argparse.Namespace) -> Loop:
    build, started = library.this_build(), time.perf_counter()
    model = library.load_model(arguments.model)
    load_ms = 1000 * (time.perf_counter() - started)
    prompt = random_prompt(library.vocabulary_size(model), arguments.batch, arguments.context)
    cached = prompt if arguments.workload == "generate" else prompt[:, :-1]
    capacity, flash = arguments.context + arguments.new_tokens - 1, arguments.flash_attention
    shape = Shape(arguments.batch, capacity, arguments.threads, arguments.cache_type, flash == "on")
    if flash == "compare":
        return Loop(lambda: flash_speedups(model, shape, cached), None)
    generator = LlamaGenerator(model, shape)

    def report() -> dict[str, Any]:
        if not np.isfinite(generator.logits).all():
            raise OvbenchError(f"Its logits are not finite, so {arguments.model.name} may be damaged.")
        return {
            "tokens": np.concatenate(generator.longest, axis=1).tolist(),
            "load_ms": load_ms,
            "build": build._asdict(),
            "repacked": any(
                " model buffer size" in line and "CPU_Mapped" not in line for line in library.log
            ),
        }

    loop = Loop(report, cpu_meter())
    if arguments.workload == "generate":
        return loop.generating(generator, prompt, arguments.new_tokens, rewinds=arguments.rewind)
    generator.prefill(cached)
    return loop.stepping(generator.decode, generator.rewinder())


def main() -> None:
    parser = loop_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True, help="A GGUF file, or its first part.")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--cache-type", required=True, help="As llama.cpp names it.")
    parser.add_argument("--flash-attention", choices=("on", "off", "compare"), required=True)
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()

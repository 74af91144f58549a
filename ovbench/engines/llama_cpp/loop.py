"""Times one round of a workload in llama.cpp, and prints it as a line of JSON."""

import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ovbench.artifacts.llama import library
from ovbench.engines.llama_cpp.attention import flash_speedups, serving_speedup
from ovbench.engines.llama_cpp.context import Shape
from ovbench.engines.llama_cpp.generator import LlamaGenerator
from ovbench.engines.llama_cpp.server import LlamaServer
from ovbench.engines.looping import Loop, random_prompt
from ovbench.engines.program import asked_work, program_parser, serve_or_print
from ovbench.engines.serving.answering import Answering
from ovbench.engines.serving.session import WarmLoad, session_on
from ovbench.engines.serving.traffic import Ask
from ovbench.system.energy import cpu_meter
from ovbench.system.errors import OvbenchError


def load(arguments: Namespace) -> Loop | WarmLoad | Answering | SimpleNamespace:
    build, started = library.this_build(), time.perf_counter()
    model = library.load_model(arguments.model)
    load_ms, flash = 1000 * (time.perf_counter() - started), arguments.flash_attention
    capacity = arguments.slot_tokens or arguments.context + (arguments.new_tokens or 1) - 1
    shape = Shape(
        arguments.slots or arguments.batch, capacity, arguments.threads, arguments.cache_type, flash == "on"
    )

    def describe() -> dict[str, Any]:
        is_repacked = any(" model buffer size" in line and "CPU_Mapped" not in line for line in library.log)
        return {"load_ms": load_ms, "build": build._asdict(), "repacked": is_repacked}

    if arguments.slots:
        at_once = max(shape.tokens_at_once, arguments.batched_tokens)
        shape = replace(shape, tokens_at_once=at_once)
        if flash == "compare":
            ask = Ask(
                random_prompt(arguments.vocabulary, 1, arguments.context)[0].tolist(), arguments.new_tokens
            )
            return SimpleNamespace(
                report=lambda: serving_speedup(model, shape, arguments.batched_tokens, ask)
            )
        server = LlamaServer(
            model, shape, arguments.batched_tokens, arguments.ends, prefix_caching=arguments.prefix_caching
        )
        return session_on(server, arguments, describe)
    prompt, new_tokens = asked_work(arguments, library.vocabulary_size(model))
    if flash == "compare":
        return SimpleNamespace(report=lambda: flash_speedups(model, shape, prompt(0)))
    generator = LlamaGenerator(model, shape)

    def describe_if_sound() -> dict[str, Any]:
        if not np.isfinite(generator.logits).all():
            raise OvbenchError(f"Its logits are not finite, so {arguments.model.name} may be damaged.")
        return describe()

    return Loop(generator, prompt, new_tokens, describe_if_sound, cpu_meter())


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True, help="A GGUF file, or its first part.")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--cache-type", required=True, help="As llama.cpp names it.")
    parser.add_argument("--flash-attention", choices=("on", "off", "compare"), required=True)
    parser.add_argument("--slots", type=int, help="For serve: the requests that run at once.")
    parser.add_argument("--slot-tokens", type=int)
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()

"""Serves one load in OpenVINO GenAI, and prints its figures as a line of JSON. Scripts run this module."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.engines.genai.pipeline import Pipeline
from ovbench.engines.genai.traffic import Ask, Traffic, poisson_arrivals
from ovbench.errors import explain
from ovbench.results.promise import Promise
from ovbench.results.schema import Round
from ovbench.results.serving import Load
from ovbench.system.files import read_json_object
from ovbench.system.processes import CONNECTION_VARIABLE
from ovbench.system.workers import answer_calls

_USUAL_SEQUENCES = 256


class WarmLoad(Traffic):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._pipeline = Pipeline(
            arguments.model,
            arguments.extension,
            read_json_object(arguments.config)["CPU"],
            num_kv_blocks=arguments.cache_blocks,
            max_num_batched_tokens=arguments.batched_tokens,
            max_num_seqs=min(arguments.batched_tokens, max(_USUAL_SEQUENCES, arguments.users or 0)),
            enable_prefix_caching=arguments.prefix_caching,
        )
        arrivals = poisson_arrivals(arguments.rate) if arguments.rate else None
        super().__init__(self._pipeline, _asks(arguments), arguments.users, arrivals)
        self.warm(arguments.warm_up)

    def ready(self) -> int:
        return 1

    def report(self) -> dict[str, Any]:
        return {"phases": {}, "served": self.served(), "compile_ms": self._pipeline.compile_ms}

    def close(self) -> None:
        self._pipeline.close()


def _asks(arguments: argparse.Namespace) -> Callable[[int], Ask]:
    if arguments.prompts:
        asks = [Ask(*ask) for ask in read_json_object(arguments.prompts)["requests"]]
        return lambda index: asks[index % len(asks)]

    def random_ask(index: int) -> Ask:
        prompt = np.random.default_rng(index).integers(arguments.vocabulary, size=arguments.context)
        return Ask(prompt.tolist(), arguments.new_tokens)

    return random_ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for file in ("--model", "--config", "--extension", "--prompts"):
        parser.add_argument(file, type=Path, required=file in ("--model", "--config"))
    for count in ("--vocabulary", "--cache-blocks", "--batched-tokens", "--requests"):
        parser.add_argument(count, type=int, required=True)
    for count in ("--users", "--context", "--new-tokens"):
        parser.add_argument(count, type=int)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--warm-up", type=int, default=0, help="Arrivals that do not count.")
    parser.add_argument("--slo", type=Promise.parse)
    parser.add_argument("--prefix-caching", action="store_true")
    arguments = parser.parse_args()
    if CONNECTION_VARIABLE in os.environ:
        os.environ["OPENVINO_LOG_LEVEL"] = "5"  # Only its log says what GenAI compiled.
        return answer_calls(lambda: WarmLoad(arguments))
    try:
        load = WarmLoad(arguments)
        *_, has_throughput = load.stretch(arguments.requests)
        while not has_throughput:
            *_, has_throughput = load.stretch(1)
        load.drain()
    except Exception as error:
        print(json.dumps({"error": str(explain(error))}))
        sys.exit(1)
    print(json.dumps(Load(arguments.users, [Round(**load.report())], arguments.slo).figures()))
    load.close()


if __name__ == "__main__":
    main()

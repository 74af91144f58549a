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
from ovbench.engines.genai.requests import requests_for
from ovbench.engines.genai.traffic import Ask, Traffic, poisson_arrivals
from ovbench.errors import InputError, explain
from ovbench.results.schema import Round
from ovbench.results.serving import Load
from ovbench.results.slo import Slo
from ovbench.runtime.variant import Variant
from ovbench.sources.prompts import load_prompts
from ovbench.system import memory
from ovbench.system.files import read_json_object
from ovbench.system.processes import CONNECTION_VARIABLE
from ovbench.system.workers import answer_calls

_USUAL_SEQUENCES = 256


class WarmLoad(Traffic):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._pipeline = Pipeline(
            arguments.model,
            arguments.extension,
            Variant.open(arguments.variant).config if arguments.variant else {},
            read_json_object(arguments.config)["CPU"],
            num_kv_blocks=arguments.cache_blocks,
            max_num_batched_tokens=arguments.batched_tokens,
            max_num_seqs=min(arguments.batched_tokens, max(_USUAL_SEQUENCES, arguments.users or 0)),
            dynamic_split_fuse=not arguments.whole_prompts,
            enable_prefix_caching=arguments.prefix_caching,
        )
        arrivals = poisson_arrivals(arguments.rate) if arguments.rate else None
        super().__init__(self._pipeline, _asks(arguments), arguments.users, arrivals)
        self.warm(arguments.warm_up)

    def ready(self) -> int:
        return 1

    def report(self) -> dict[str, Any]:
        return {"phases": {}, "served": self.served(), "compile_ms": self._pipeline.compile_ms}

    def idle_mb(self) -> float:
        return memory.idle_mb(self._short_pass)

    def _short_pass(self) -> None:
        self._send(self._now, Ask([0], 1))
        self._step()

    def close(self) -> None:
        self._pipeline.close()


def _asks(arguments: argparse.Namespace) -> Callable[[int], Ask]:
    if arguments.prompts or arguments.prompts_file:
        asks = (
            [Ask(*ask) for ask in read_json_object(arguments.prompts)["requests"]]
            if arguments.prompts
            else _read(arguments)
        )
        return lambda index: asks[index % len(asks)]

    def random_ask(index: int) -> Ask:
        prompt = np.random.default_rng(index).integers(arguments.vocabulary, size=arguments.context)
        return Ask(prompt.tolist(), arguments.new_tokens)

    return random_ask


def _read(arguments: argparse.Namespace) -> list[Ask]:
    column = arguments.prompts_column
    prompts = load_prompts(f"{arguments.prompts_file}{f'#{column}' * bool(column)}")
    if prompts.label != arguments.prompts_label:
        raise InputError(f"{arguments.prompts_file} has changed since it was measured. Measure it again.")
    variant, trusted = Variant.open(arguments.variant), arguments.trust_remote_code
    return requests_for(variant, prompts, arguments.new_tokens, arguments.chat, trusted).asks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for file in ("--model", "--config", "--extension", "--prompts", "--prompts-file", "--variant"):
        parser.add_argument(file, type=Path, required=file in ("--model", "--config"))
    for count in ("--vocabulary", "--cache-blocks", "--batched-tokens", "--requests"):
        parser.add_argument(count, type=int, required=True)
    for count in ("--users", "--context", "--new-tokens"):
        parser.add_argument(count, type=int)
    for text in ("--prompts-column", "--prompts-label", "--chat"):
        parser.add_argument(text)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--warm-up", type=int, default=0, help="Arrivals that do not count.")
    parser.add_argument("--slo", type=Slo.parse)
    parser.add_argument("--whole-prompts", action="store_true", help="Never split one over several passes.")
    parser.add_argument("--prefix-caching", action="store_true")
    arguments = parser.parse_args()
    if CONNECTION_VARIABLE in os.environ:
        os.environ["OPENVINO_LOG_LEVEL"] = "5"  # Only its log says what GenAI compiled.
        return answer_calls(lambda: WarmLoad(arguments))
    try:
        load = WarmLoad(arguments)
        *_, has_throughput = load.time_slice(arguments.requests)
        while not has_throughput:
            *_, has_throughput = load.time_slice(1)
        load.drain()
    except Exception as error:
        print(json.dumps({"error": str(explain(error))}))
        sys.exit(1)
    print(json.dumps(Load(arguments.users, [Round(**load.report())], arguments.slo).figures()))
    load.close()


if __name__ == "__main__":
    main()

"""An engine's program. It serves a session, or for a script runs one round alone and prints a line of JSON.

Stored scripts hold its flags, so those must stay.
"""

import argparse
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.engines.looping import random_prompt
from ovbench.results.schema import Kind
from ovbench.results.slo import Slo
from ovbench.system.errors import Skipped, explain
from ovbench.system.processes import CONNECTION_VARIABLE
from ovbench.system.workers import answer_calls


def program_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workload", type=Kind, choices=list(Kind), default=Kind.LOAD)
    for count in ("--batch", "--context", "--new-tokens", "--seconds", "--vocabulary"):
        parser.add_argument(count, type=int)
    parser.add_argument("--variant", type=Path, help="The folder with the model's config and tokenizer.")
    parser.add_argument("--trust-remote-code", action="store_true")
    load = parser.add_argument_group("serve")
    for count in ("--users", "--requests", "--batched-tokens"):
        load.add_argument(count, type=int)
    for file in ("--prompts", "--prompts-file"):
        load.add_argument(file, type=Path)
    for text in ("--prompts-column", "--prompts-label", "--chat"):
        load.add_argument(text)
    for number in ("--rate", "--think-time"):
        load.add_argument(number, type=float)
    load.add_argument("--warm-up", type=int, default=0, help="Arrivals that do not count.")
    load.add_argument("--first-prompt", type=int, default=0)
    load.add_argument(
        "--ends", type=lambda text: set(map(int, text.split(","))), default=set(), help="Tokens."
    )
    load.add_argument("--slo", type=Slo.parse)
    load.add_argument("--prefix-caching", action="store_true")
    return parser


def asked_work(arguments: Namespace, vocabulary: int) -> tuple[Callable[[int], np.ndarray], int]:
    """The prompts of its `Loop`, and the new tokens."""
    context = arguments.context - (arguments.workload is Kind.STEP)
    return lambda seed: random_prompt(vocabulary, arguments.batch, context, seed), arguments.new_tokens or 2


def serve_or_print(load: Callable[[Namespace], Any], arguments: Namespace) -> None:
    if CONNECTION_VARIABLE in os.environ:
        return answer_calls(lambda: load(arguments))
    try:
        report = load(arguments).one_round(arguments.workload, arguments.seconds)
    except Exception as error:
        print(json.dumps({"error": str(explain(error)), "skipped": isinstance(error, Skipped)}))
        sys.exit(1)
    print(json.dumps(report, default=lambda samples: samples.model_dump()))

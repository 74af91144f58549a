"""Times one round of a workload in OpenVINO GenAI, and prints it as a line of JSON."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ovbench.artifacts.server.drafts import LOOKUP
from ovbench.artifacts.variant import Variant
from ovbench.engines.genai.draft_trial import GUESSES, try_guesses
from ovbench.engines.genai.generator import GenAiGenerator
from ovbench.engines.genai.pipeline import Pipeline
from ovbench.engines.looping import Loop
from ovbench.engines.program import asked_work, program_parser, serve_or_print
from ovbench.engines.serving.answering import Answering
from ovbench.engines.serving.session import WarmLoad, asks_of, session_on
from ovbench.models.attention import reuses_prefixes, rope_switch
from ovbench.models.sizes import state_bytes
from ovbench.results.schema import Kind
from ovbench.system.energy import cpu_meter
from ovbench.system.files import read_json_object
from ovbench.system.processes import CONNECTION_VARIABLE

_USUAL_SEQUENCES = 256


def load(arguments: Namespace) -> Loop | WarmLoad | Answering | SimpleNamespace:
    config = Variant.open(arguments.variant).config if arguments.variant else {}
    if arguments.batched_tokens:
        scheduling = {
            "num_kv_blocks": arguments.cache_blocks,
            "max_num_batched_tokens": arguments.batched_tokens,
            "max_num_seqs": min(arguments.batched_tokens, max(_USUAL_SEQUENCES, arguments.users or 0)),
            "dynamic_split_fuse": not arguments.whole_prompts,
            "enable_prefix_caching": arguments.prefix_caching,
        }
    else:  # As in the export's generate.py, where all but the case of long rope is LLMPipeline's default.
        scheduling = {
            "max_num_batched_tokens": sys.maxsize,
            "max_num_seqs": max(_USUAL_SEQUENCES, arguments.batch),
            "dynamic_split_fuse": not rope_switch(config),
            "enable_prefix_caching": reuses_prefixes(config),
        }
    if state_bytes(config):  # GenAI takes room for the states of so many at once.
        scheduling["max_num_seqs"] = arguments.sequences or arguments.batch
    properties = read_json_object(arguments.config)["CPU"]
    draft = (
        (arguments.draft_model, Variant.open(arguments.draft_variant).config)
        if arguments.draft_model
        else arguments.draft
    )
    scheduling["enable_prefix_caching"] |= arguments.try_guesses  # A trial asks the same again and again.
    given = (arguments.model, arguments.extension, config, properties, arguments.ends)
    pipeline = Pipeline(*given, draft, **scheduling)
    pipeline.guesses = arguments.draft_tokens
    if arguments.try_guesses:
        trial = (
            Pipeline(*given, **scheduling),
            pipeline,
            asks_of(arguments, for_trial=True),
            arguments.users,
        )
        guesses = [arguments.draft_tokens] if arguments.draft_tokens else GUESSES
        return SimpleNamespace(
            report=lambda: try_guesses(*trial, guesses, counts_prompts=arguments.workload is Kind.LOAD)
        )

    def describe() -> dict[str, Any]:
        return {"compile_ms": pipeline.compile_ms}

    if arguments.batched_tokens:
        return session_on(pipeline, arguments, describe)
    generator = GenAiGenerator(
        pipeline, arguments.new_tokens, has_prefix_cache=scheduling["enable_prefix_caching"]
    )
    return Loop(generator, *asked_work(arguments, arguments.vocabulary), describe, cpu_meter())


def main() -> None:
    parser = program_parser(__doc__)
    for file in ("--model", "--config", "--extension", "--draft-model", "--draft-variant"):
        parser.add_argument(file, type=Path, required=file in ("--model", "--config"))
    parser.add_argument("--draft", choices=[LOOKUP])
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--try-guesses", action="store_true")
    parser.add_argument("--cache-blocks", type=int)
    parser.add_argument("--sequences", type=int, help="The most at once, where each has a recurrent state.")
    parser.add_argument("--whole-prompts", action="store_true", help="Never split one over several passes.")
    if CONNECTION_VARIABLE in os.environ:
        os.environ["OPENVINO_LOG_LEVEL"] = "5"  # Only its log says what GenAI compiled.
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()

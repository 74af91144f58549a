"""Holds an export's own programs against the stored graph, which has no paging. It runs in children."""

import contextlib
import io
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovbench.artifacts.inputs import prompt_inputs
from ovbench.artifacts.ir import IR
from ovbench.artifacts.programs import SERVE_FILE
from ovbench.artifacts.server.deployment import Deployment
from ovbench.artifacts.server.drafts import guessing
from ovbench.artifacts.server.main import with_cache
from ovbench.models.attention import rope_switch, sliding_window
from ovbench.models.config import context_limit
from ovbench.system.errors import OvbenchError

_SHORT, _LONG, _NEW_TOKENS = 6, 300, 8  # The long prompt takes GenAI more than one pass.
_PAST_A_SWITCH = 64
# Of a token's log-probability, in deviations of the logits. Rounding inputs to int8 gives up to 0.035.
_MOST_ERROR = 0.1
_MOST_ERROR_BY_CACHE = {"u4": 0.5}


class Answer(NamedTuple):
    tokens: list[int]
    log_probability: float | None  # Of all together. GenAI keeps none for guessed tokens.


def probe_prompts(tokenizer: Any, config: dict[str, Any]) -> list[list[int]]:
    """A short one and a long one, which passes a sliding window and the switch of long rope."""
    from pydoc_data.topics import topics

    limit = (context_limit(config) or sys.maxsize) - _NEW_TOKENS
    switches = (
        switch + _PAST_A_SWITCH
        for switch in (sliding_window(config), rope_switch(config))
        if switch and switch < limit
    )
    length = min(limit, max(_LONG, *switches, 0))
    text = "\n".join(topics.values())[: 16 * length]
    tokens = tokenizer(text, verbose=False).input_ids
    return [tokens[: min(_SHORT, length)], tokens[:length]]


def pipeline_of(program: Path) -> Any:
    if program.name == SERVE_FILE:
        from ovbench.artifacts.server.generator import load_pipeline

        return load_pipeline(
            program.parent.absolute(), with_cache(Deployment.read(program.parent)), drafts=True
        )
    sys.argv = [str(program), "Hi"]
    with contextlib.redirect_stdout(io.StringIO()):
        return runpy.run_path(str(program), run_name="__main__")["pipeline"]


def answers_of(program: Path, prompts: Sequence[list[int]]) -> list[Answer]:
    """Its own pipeline gets the prompts, together where it batches."""
    import openvino as ov
    import openvino_genai as genai

    pipeline = pipeline_of(program)
    deployment = Deployment.read(program.parent)
    guesses = guessing(deployment.draft, deployment.draft_tokens) if deployment.draft else {}
    greedy = genai.GenerationConfig(max_new_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=1, **guesses)
    tensors = [ov.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    if isinstance(pipeline, genai.LLMPipeline):
        results = [pipeline.generate(tensor, greedy) for tensor in tensors]
        return [Answer(result.tokens[0], None if guesses else result.scores[0]) for result in results]
    results = pipeline.generate(tensors, [greedy] * len(tensors))
    return [Answer(result.m_generation_ids[0], None if guesses else result.m_scores[0]) for result in results]


def require_agreement(
    stored: IR,
    library: Path | None,
    properties: dict[str, str],
    prompts: Sequence[list[int]],
    answers: dict[str, list[Answer]],
) -> None:
    """`answers` are by program. A near tie may fall either way, so each is held against the logits."""
    from scipy.special import log_softmax

    from ovbench.artifacts.loading import make_core

    request = make_core(library).compile_model(stored.xml, "CPU", properties).create_infer_request()
    most = _MOST_ERROR_BY_CACHE.get(properties["KV_CACHE_PRECISION"], _MOST_ERROR)
    known: dict[tuple[int, ...], np.ndarray] = {}
    for program, given in answers.items():
        for prompt, answer in zip(prompts, given, strict=True):
            if (tokens := (*prompt, *answer.tokens[:-1])) not in known:
                request.reset_state()
                logits = request.infer(prompt_inputs(stored.inputs, np.array([tokens])), share_outputs=True)
                known[tokens] = log_softmax(logits["logits"][0, len(prompt) - 1 :].astype(np.float64), axis=1)
            if not _error(answer, known[tokens]) <= most:
                raise OvbenchError(
                    f"{program} answers a prompt of {len(prompt):,} tokens otherwise than the stored graph."
                )


def _error(answer: Answer, expected: np.ndarray) -> float:
    chosen = expected[np.arange(len(expected)), answer.tokens]
    regret, drift = (
        (expected.max(axis=1) - chosen).mean(),
        abs((answer.log_probability or chosen.sum()) - chosen.sum()) / len(chosen),
    )
    return float(max(regret, drift) / expected.std(axis=1).mean())

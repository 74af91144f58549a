"""`generate` and scoring go the way of the export."""

import numpy as np
import pytest

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.paged import PagedModel
from ovbench.artifacts.variant import Variant
from ovbench.engines.looping import Loop, random_prompt
from ovbench.engines.sessions import Call
from ovbench.system.child import call_in_child
from tests import tiny
from tests.bench.test_run import QUICK, result_of


def test_its_tokens_are_pytorchs_after_each_return_to_the_prompt(copy):
    given = QUICK | {"workload": "generate", "kv_dtype": "f32", "batch": 2, "context": 70, "new_tokens": 12}
    prefill, decode = ovbench.run(copy.model / "fp32", results=copy.root / "results", **given)
    (measured,) = result_of(decode)["rounds"]
    assert measured["tokens"] == tiny.greedy_tokens(
        copy.checkpoint, random_prompt(tiny.VOCABULARY, 2, 70), 12
    )
    assert (decode["engine"], decode["kv_dtype"], decode["ttft_ms"]) == (
        "genai",
        "f32",
        prefill["latency_ms"],
    )
    assert decode["tokens_per_s"] == pytest.approx(2000 / decode["latency_ms"])
    assert min(decode["compile_ms"], decode["peak_rss_mb"], decode["bandwidth_share"]) > 0


def test_no_timed_prompt_is_one_that_a_prefix_cache_has_seen():
    class Recording:
        reset = decode = int
        generated = list

        def prefill(self, prompt):
            prompts.append(prompt.tobytes())

        def rewinder(self):
            return int

    prompts = []
    loop = Loop(Recording(), lambda seed: random_prompt(256, 1, 8, seed), 4, dict, None)
    counts = [
        len(loop.run(call, 5).latencies_ms) for call in (Call.TOKEN, Call.PROMPT, Call.TOKEN, Call.PROMPT)
    ]
    assert (counts, len(prompts), len(set(prompts))) == ([5] * 4, 11, 11)


def test_a_score_goes_through_the_cache_that_is_deployed(built):
    tokens, errors = tiny.some_tokens(2, 70), {}
    for cache in ("f32", None, "u8", "u4"):
        logits = tiny.scored_logits(built.model / "fp32", tokens, kv_dtype=cache)
        errors[cache] = tiny.relative_error(logits, tiny.torch_logits(built.checkpoint, tokens))
    assert (
        errors["f32"] < 1e-5 < errors[None] < 2e-3
        and 2 * errors[None] < errors["u8"] < errors["u4"] / 2 < 0.2
    )


def answers_to_padded_prompts(model, prompts):
    import torch

    mask = np.array([[0] * (40 - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    padded = np.zeros_like(mask)
    padded[mask == 1] = np.concatenate(prompts)
    settings = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    answers = model.load_for_batches().generate(
        torch.tensor(padded), attention_mask=torch.tensor(mask), **settings
    )
    return answers[:, 40:].tolist()


def test_tasks_generate_through_the_paged_cache_as_it_grows(built):
    first, second = tiny.some_tokens(2, 40)
    prompts = [first, second[:9]]
    answers = call_in_child(
        answers_to_padded_prompts, tiny.scored(built.model / "fp32", kv_dtype="f32"), prompts
    )
    assert answers == [tiny.greedy_tokens(built.checkpoint, prompt[None], 30)[0] for prompt in prompts]


def test_paged_convolutions_take_all_tokens_as_one_image(built):
    graph_set = GraphSet.open(Variant.open(built.model / "w8a8"), "stock", "convolution", built.root)
    model, tokens = (
        PagedModel(*graph_set.for_paging, {"INFERENCE_PRECISION_HINT": "f32"}),
        tiny.some_tokens(2, 20),
    )
    expected = tiny.openvino_logits(graph_set.graph("stored").xml, tokens, 20)
    assert tiny.relative_error(model.feed(list(tokens)).reshape(expected.shape), expected) < 0.03
    nodes = model.compiled.get_runtime_model().get_ops()
    inputs = [
        node.input(0).get_partial_shape()
        for node in nodes
        if node.rt_info["layerType"].value == "Convolution"
    ]
    assert len(inputs) >= 6 and all((shape[0], shape[2]) == (1, 40) for shape in inputs)

import json
from pathlib import Path

import pytest

import ovbench
from ovbench.engines.serving.traffic import Ask
from ovbench.system.child import call_in_child
from tests import tiny
from tests.bench.test_run import result_of, run_script
from tests.llama.parts import rewrite, stored

pytestmark = pytest.mark.llama

QUICK = {"workload": "serve", "seconds": 0, "threads": 1, "flash_attention": "on", "requests": 6}


def serve_together(path, prompts, options, waves):
    """The answers, and the tokens of each pass."""
    from ovbench.artifacts.llama.library import load_model
    from ovbench.engines.llama_cpp.context import Shape
    from ovbench.engines.llama_cpp.server import LlamaServer

    shape = Shape(2, 64, 1, "f32", False)
    server, answers, passes = LlamaServer(load_model(path), shape, 16, **options), [[] for _ in prompts], []
    run = server._context.run
    server._context.run = lambda tokens, *more: passes.append(len(tokens)) or run(tokens, *more)
    ended = 0
    for wave in waves:
        for request in wave:
            server.add(request, Ask(prompts[request], 3 + request))
        while ended <= wave[-1]:
            for event in server.step():
                answers[event.request] += event.tokens
                ended += event.has_ended
    return answers, passes


@pytest.mark.parametrize(("waves", "reused"), [([range(4)], 0), ([range(4)], 2), ([[0], range(1, 4)], 3)])
def test_requests_that_share_passes_and_slots_get_the_tokens_of_transformers(both, waves, reused):
    prompts = tiny.some_tokens(4, 25)
    prompts[:, :20] = prompts[0, :20]
    prompts[:, 20] = range(4)
    options = {"prefix_caching": bool(reused)}
    answers, passes = call_in_child(
        serve_together, stored("F32").absolute(), prompts.tolist(), options, waves
    )
    assert answers == [
        tiny.greedy_tokens("Wide", prompt[None], 3 + at)[0] for at, prompt in enumerate(prompts)
    ]
    # Later requests find the common beginning in their own slot, or in another.
    assert (max(passes), sum(passes)) == (16, 4 * 25 + (2 + 3 + 4 + 5) - 20 * reused)


def test_both_engines_serve_the_same_requests_by_turns(both):
    Path("prompts.txt").write_text("kato mi\nren sul op vi no\n")
    given = QUICK | {"users": 3, "prompts": "prompts.txt", "new_tokens": 4, "slo": "ttft=60s"}
    ours, theirs = ovbench.run("models/wide", gguf="Q8_0", **given | {"flash_attention": None})
    assert (theirs["engine"], theirs["baseline_engine"], theirs["paired"], theirs["slo_met"]) == (
        "llama.cpp", "genai", True, True
    )  # fmt: skip
    assert theirs["speedup"] == pytest.approx(theirs["tokens_per_s"] / ours["tokens_per_s"])
    (speedup,) = result_of(theirs)["executed"]["properties"]["flash_attention_speedups"].values()
    assert theirs["attention"] == ("flash" if speedup >= 1 else "plain")
    served = [result_of(row)["rounds"][0]["served"] for row in (ours, theirs)]
    assert (
        len(
            {
                str(sorted((one["prompt_tokens"], one["tokens"]) for one in part["requests"]))
                for part in served
            }
        )
        == 1
    )
    printed = json.loads(run_script(Path(theirs["script"]).absolute()).stdout)
    assert (printed["requests"], printed["failed_requests"], printed["output_tokens"]) == (6, 0, 4)
    rewrite(stored("Q8_0"), "theirs.gguf")
    assert "needs its source's tokenizer" in ovbench.run("theirs.gguf", **given)[0]["reason"]
    (row,) = ovbench.run("theirs.gguf", rate=20, context=9, new_tokens=2, **QUICK)
    assert (row["status"], row["prompt_tokens"], row["output_tokens"]) == ("ok", 9, 2)

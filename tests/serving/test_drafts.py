"""Speculative decoding: its answers, its figures, and its way into an export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.engines.genai.drafting import Draft, choose
from ovbench.engines.serving.answering import Answering
from ovbench.engines.serving.traffic import Ask, Event
from ovbench.engines.sessions import Call
from ovbench.system.child import call_in_child
from tests import tiny
from tests.results.factory import rendered

QUICK = {"new_tokens": 12, "rounds": 1, "seconds": 0, "prompts": "chats.jsonl"}


def answers_with_each_draft(main, small, prompts):
    from ovbench.engines.genai.pipeline import Pipeline

    found = []
    for draft in ("lookup", (small.graph("stateful").xml, {})):
        scheduling = {
            "num_kv_blocks": 64,
            "enable_prefix_caching": True,
            "max_num_batched_tokens": 16,
            "max_num_seqs": 4,
        }
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        server = Pipeline(main.graph("stateful").xml, main.library, {}, exact, (), draft, **scheduling)
        answers, passes = [[] for _ in range(2 * len(prompts))], 0
        for lap in range(2):  # The second finds its prompts in the cache.
            for at, prompt in enumerate(prompts):
                server.add(lap * len(prompts) + at, Ask(prompt, 45))
            while server._handles:
                for event in server.step():
                    answers[event.request] += event.tokens
                    passes += 1
        found.append((answers, passes))
    return found


def test_a_drafted_answer_differs_from_the_plain_one_only_at_a_near_tie(copy):
    main, small = (
        GraphSet.open(Variant.open(copy.model / name), "packed", None, copy.root)
        for name in ("w8a8", "w8a8-sparse70")
    )
    prompts = [np.tile(row, 3).tolist() for row in tiny.some_tokens(3, 10)]
    for answers, passes in call_in_child(answers_with_each_draft, main, small, prompts):
        assert passes < sum(map(len, answers)) == 6 * 45
        for prompt, answer in zip(prompts * 2, answers, strict=True):
            logits = tiny.openvino_logits(
                main.graph("stateful").xml, np.array([prompt + answer]), 30, main.library
            )[0, 29:-1]
            assert (logits.max(axis=1) - logits[range(45), answer] < 0.05 * logits.std()).all()


def test_tokens_a_second_come_from_all_tokens_over_all_time(monkeypatch):
    class Guessing:
        now, steps = 0.0, iter([1] + [3, 1, 1] * 20)

        def add(self, request, ask):
            self.request = request

        def cancel_all(self):
            pass

        def step(self):
            self.now += 0.03
            return [Event(self.request, [0] * next(self.steps))]

    server = Guessing()
    monkeypatch.setattr("ovbench.engines.serving.answering.time.perf_counter", lambda: server.now)
    samples = Answering(server, lambda _: Ask([1], 999), 1).run(Call.TOKEN, 50).samples(1, np.mean)
    assert (samples.tokens_per_s, samples.tokens_per_pass) == pytest.approx((5 / 0.09, 5 / 3))


def test_auto_takes_the_best_draft_or_none():
    lookup, small = Draft("lookup"), Draft("small/int8")
    assert choose({lookup: {1: 1.2, 2: 1.1}, small: {1: 1.1, 2: 1.4}}, may_refuse=True)[:2] == (small, 2)
    assert choose({lookup: {1: 1.03, 2: 0.9}}, may_refuse=True)[:2] == (None, None)
    assert choose({lookup: {1: 0.95, 2: 0.9}}, may_refuse=False)[:2] == (lookup, 1)


def test_drafts_take_turns_with_their_variant_and_have_scripts(chat_model):
    rows = ovbench.run("models/m/fp32", draft="lookup,models/m/fp32", **QUICK)
    plain, lookup, itself = (row for row in rows if row["phase"] == "decode")
    assert [row["draft"] for row in (plain, lookup, itself)] == [None, "lookup", "m/fp32"]
    assert plain["tokens_per_pass"] == 1 <= lookup["tokens_per_pass"] and itself["tokens_per_pass"] > 1.5
    for row in (lookup, itself):
        assert (
            row["draft_speedup"]
            == row["speedup"]
            == pytest.approx(row["tokens_per_s"] / plain["tokens_per_s"])
        )
        assert row["paired"] and row["draft_speedup_low"] and "A trial on other prompts" in row["notes"]
    assert "tokens a pass" in rendered("table", rows) and "draft lookup" in rendered("html", rows)
    printed = json.loads(subprocess.run([itself["script"]], capture_output=True, check=True).stdout)
    assert printed["phases"]["decode"]["tokens_per_pass"] > 1.5


@pytest.mark.slow
def test_a_small_model_is_built_by_the_same_recipe_and_serves_a_load(chat_model):
    shutil.copytree("m", "small")
    asked = {"workload": "serve", "users": 2, "requests": 4, "draft": "small", "draft_tokens": 3}
    plain, drafted = ovbench.run("models/m/int8", kernel="packed", **QUICK | asked)
    assert (drafted["draft"], drafted["draft_tokens"], drafted["failed_requests"]) == ("small/int8", 3, 0)
    assert drafted["tokens_per_pass"] >= plain["tokens_per_pass"] == 1 and not drafted["preempted_requests"]
    tokenizer = json.loads(Path("models/small/int8/tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["other"] = 0
    Path("models/small/int8/tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ovbench.InputError, match="cannot guess"):
        ovbench.run("models/m/int8", draft="models/small/int8")


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["lookup", "models/m/int8"])
def test_an_export_and_its_server_carry_the_draft(chat_model, start_server, draft):
    folder = ovbench.export("models/m/int8", kernel="packed", draft=draft, draft_tokens=3)
    said = subprocess.run(
        [sys.executable, folder / "generate.py", "kato"], capture_output=True, text=True, check=True
    )
    with start_server(sys.executable, folder / "serve.py") as running:
        assert "guess 3 tokens" in running.log.read_text()
        asked = {"model": folder.name, "messages": [{"role": "user", "content": "kato"}], "max_tokens": 32}
        sampled, greedy = (
            running.client().chat.completions.create(**asked, temperature=heat) for heat in (1, 0)
        )
    assert (
        sampled.usage.completion_tokens and greedy.choices[0].message.content.strip() == said.stdout.strip()
    )


@pytest.mark.slow
def test_a_decision_tries_drafts_for_its_winner(chat_model):
    asked = {"recipe": "fp32", "data": "text.txt", "windows": 4, "window": 32, "context": 16, "new_tokens": 4}
    decision = ovbench.recommend("models/m", draft="models/m/int8", seconds=0, rounds=1, **asked)
    assert "lookup" in decision.drafted.notes and "m/int8" in decision.drafted.notes
    assert (
        ("--draft" in decision.export_command)
        == bool(decision.best["draft"])
        != ("does not pay" in decision.render())
    )

"""A decision that follows the user's chats."""

import json
import statistics
from pathlib import Path

import pytest

import ovbench
from ovbench.decision.question import ask
from tests import chats, tiny

QUICK = {"rounds": 1, "seconds": 0, "draft": "off"}


def save_support(words):
    talks = [
        chats.chat(tiny.prose(seed, 4), tiny.prose(500 + seed, 3), system=tiny.prose(9, words))
        for seed in range(47)
    ]
    chats.save("support.jsonl", [{"messages": talk} for talk in talks])
    prompts = [len(f"system: {s['content']}.\nuser: {u['content']}.\nassistant: ") for s, u, _ in talks]
    return statistics.median(prompts), statistics.median(len(talk[-1]["content"]) + 1 for talk in talks)


@pytest.mark.slow
def test_the_chats_calibrate_are_scored_and_give_the_timed_lengths(chat_model):
    lengths = save_support(100)
    asked = {"data": "support.jsonl", "recipe": "w4a8", "kernel": "stock", "max_perplexity_increase": "90%"}
    decision = ovbench.recommend(
        "m", answers="answers.jsonl", set={"calibration.samples": 4}, **asked, **QUICK
    )
    (row,) = (row for row in decision.rows if row["variant"] == "w4a8")
    manifest = json.loads(Path("models/m/w4a8/ovbench.json").read_text())
    assert (manifest["calibration"]["name"], row["text"]) == (
        "support.jsonl:calibration-chats",
        "support.jsonl:held-out-chats",
    )
    assert (row["context"], row["new_tokens"]) == lengths and "overlaps" not in row["notes"]
    assert row["answers"] == row["windows"] == len(Path("answers.jsonl").read_text().splitlines())
    assert f"For w4a8, {row['same_answers']} of {row['answers']} answers equal" in " ".join(
        decision.sentences
    )
    assert "--calibration" not in decision.command

    ovbench.compress("m", "w4a8", calibration="text.txt", set={"calibration.samples": 4}, force=True)
    assert "w4a8 came from a calibration on text.txt" in " ".join(
        ovbench.recommend("m", **asked, **QUICK).sentences
    )


@pytest.mark.slow
def test_named_settings_win_and_a_capacity_serves_the_chats(chat_model):
    prompt, answer = save_support(100)
    named = ask(
        ["m"], "decode", {"data": "support.jsonl", "new_tokens": 5, "calibration": "text.txt"}, dry_run=True
    )
    assert [named.keywords[key] for key in ("context", "new_tokens", "calibration")] == [
        prompt,
        5,
        "text.txt",
    ]
    typed = tiny.cli(
        "recommend", "m", "--data", "support.jsonl", "--recipe", "int8", "--dry-run", cwd=chat_model
    )
    assert f"context {prompt}, new tokens {answer}," in typed.stdout
    serving = ask(["m"], "capacity", {"data": "support.jsonl"}, dry_run=True).keywords
    assert (serving["prompts"], serving["prefix_caching"]) == ("support.jsonl", True)


@pytest.mark.exhaustive
def test_a_u8_cache_is_a_candidate_only_where_it_is_scored_at_the_timed_length(chat_model):
    save_support(220)
    asked = {"recipe": "int8", "kernel": "stock", "objective": "memory", **QUICK}
    rows = ovbench.recommend("models/m", data="support.jsonl", **asked).rows
    found = {(row["variant"], row["kv_dtype"]): row for row in rows}
    assert set(found) == {("fp32", "f16"), ("int8", "f16"), ("int8", "u8")}
    assert found["int8", "u8"]["paired"] and found["int8", "u8"]["baseline"] == "fp32"
    assert found["int8", "u8"]["kl_divergence"] != found["int8", "f16"]["kl_divergence"]
    short = ovbench.recommend("models/m", data="text.txt", context=1500, **chats.SCORING, **asked)
    assert len(short.rows) == 2 and "A u8 cache was not tried" in short.sentences[-1]


def test_only_what_is_known_to_be_within_the_budget_is_recommended(chat_model):
    asked = {"recipe": "int8", "kernel": "stock", "objective": "memory", **chats.TIMING}
    decision = ovbench.recommend("models/m", windows=1, **asked)
    assert decision.best["variant"] == "fp32" and list(decision.best["by_text"]) == ["prose", "chat", "code"]
    assert [row["within_budget"] for row in decision.rows if row["variant"] == "int8"] == [None]

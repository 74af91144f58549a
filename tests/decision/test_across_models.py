import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import ovbench
from ovbench.decision.across import short_names
from tests import chats, tiny

TIMING = {"context": 16, "new_tokens": 4, "rounds": 1, "seconds": 0, "kernel": "stock", "draft": "off"}


def bits(checkpoint, context, scored):
    """Of the second text after the first."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    before, after = (tokenizer(text, add_special_tokens=False).input_ids for text in (context, scored))
    tokens = torch.tensor([before + after])
    logs = torch.from_numpy(tiny.torch_logits(checkpoint, tokens.numpy()))[0].log_softmax(-1)
    return -logs[range(len(before) - 1, tokens.shape[1] - 1), after].sum().item() / math.log(2), len(after)


@pytest.mark.parametrize(
    ("models", "names"),
    [
        ("smollm2-1.7b-instruct smollm2-360m-instruct", "1.7b 360m"),
        ("llama-7b llama-7b-chat", "7b 7b-chat"),
        ("a-b a-b-b", "b b-b"),
        ("llama-7b mpt-7b gpt2", "llama-7b mpt-7b gpt2"),
    ],
)
def test_short_names_keep_what_tells_models_apart(models, names):
    assert list(short_names(models.split()).values()) == names.split()


@pytest.mark.slow
def test_models_with_other_tokenizers_share_their_text_and_their_turns(chat_model, built):
    shutil.copytree(built.checkpoint, "Tiny")
    decision = ovbench.recommend(
        ["Tiny", "m"], recipe="fp32", data="text.txt", window=16, windows=3, max_perplexity_increase="1%",
        output="page.html", **TIMING,
    )  # fmt: skip
    rows = {row["model"]: row for row in decision.rows}
    assert [row["variant"] for row in rows.values()] == ["fp32", "fp32"]
    tokenizer = AutoTokenizer.from_pretrained("Tiny")
    windows = torch.tensor(tokenizer(Path("text.txt").read_text()).input_ids[:48]).reshape(3, 16)
    passages = [(tokenizer.decode(window[:1]), tokenizer.decode(window[1:])) for window in windows]
    size, (theirs, counts) = (
        sum(len(text) for _, text in passages),
        zip(*(bits("m", *pair) for pair in passages), strict=True),
    )
    first = 45 * math.log2(tiny.perplexity(Path("Tiny"), windows.numpy()))
    assert rows["tiny"]["bits_per_byte"] == pytest.approx(first / size, rel=1e-3)
    assert rows["m"]["bits_per_byte"] == pytest.approx(sum(theirs) / size, rel=1e-3)
    assert rows["m"]["token_ratio"] == pytest.approx(sum(counts) / 45)
    assert 1 + rows["m"]["perplexity_increase"] == pytest.approx(2 ** ((sum(theirs) - first) / 45), rel=1e-2)
    assert (rows["m"]["paired"], rows["m"]["baseline"], rows["m"]["kl_divergence"]) == (
        True,
        "tiny/fp32",
        None,
    )
    timed = [
        json.loads(Path(row["result"]).read_text())["rounds"][0]["phases"]["decode"] for row in rows.values()
    ]
    assert timed[0]["cycles"] == timed[1]["cycles"]
    assert decision.best["model"] == "tiny" and decision.sentences[0].startswith("Deploy tiny/fp32, the ")
    assert "change from tiny's" in decision.render("markdown") and "original" not in decision.render()
    assert "bits a byte" in decision.render() and "m/fp32" in Path("page.html").read_text()
    assert "models/tiny/fp32 --out exports/tiny-fp32" in decision.export_command
    # That score belongs to this decision, and says nothing of m against its own source.
    (alone,) = ovbench.evaluate("models/m/fp32", data="text.txt", window=16, windows=3)
    assert abs(alone["perplexity_increase"]) < 1e-3


@pytest.mark.slow
def test_models_are_scored_on_the_same_chats_when_one_was_calibrated_on_them(chat_model):
    shutil.copytree("m", "other")
    tiny.edit("other/config.json", '"rms_norm_eps": 1e-06', '"rms_norm_eps": 0.01')
    budget = {"calibration.samples": 2, "calibration.length": 32}
    ovbench.compress("other", "w4a8", calibration="chats.jsonl", set=budget)
    decision = ovbench.recommend(
        ["models/m/fp32", "models/other/w4a8"], data="chats.jsonl", **chats.SCORING, **TIMING
    )
    first, second = sorted(decision.rows, key=lambda row: row["model"])
    assert all(first[key] == second[key] for key in ("text_sha256", "scored_tokens", "reference_perplexity"))
    assert (
        "held-out chats" in first["notes"]
        and second["reference_model"] == "m"
        and second["kl_divergence"] > 0
    )

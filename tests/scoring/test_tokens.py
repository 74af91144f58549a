"""What the scored model really gets to see, and how much it may say."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ovbench
from tests import tiny


def with_bos(copy, *, added):
    """The fp32 variant and its checkpoint, with a tokenizer that has a BOS token."""
    tokenizer = AutoTokenizer.from_pretrained(copy.checkpoint, bos_token="<|endoftext|>")
    tokenizer.add_bos_token = added
    for folder in (copy.checkpoint, copy.model / "fp32"):
        tokenizer.save_pretrained(folder)
    return tokenizer


def test_every_window_starts_with_bos_and_is_not_compared_with_one_that_does_not(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    flags = {"data": "scoring.txt", "window": 16, "windows": 3, "reference": False}
    (plain,) = ovbench.evaluate("models/tiny/fp32", results="old", **flags)
    windows = np.array(with_bos(copy, added=True)(copy.scoring.read_text()).input_ids[:48]).reshape(3, 16)
    windows[:, 0] = 0
    logits = torch.from_numpy(tiny.torch_logits(copy.checkpoint, windows))[:, :-1].transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(windows[:, 1:])).exp().item()
    (row,) = ovbench.evaluate("models/tiny/fp32", results="new", **flags)
    assert row["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert (plain["windows_start_with_bos"], row["windows_start_with_bos"]) == (False, True)
    assert "cannot be compared" in tiny.cli("report", "old", "new", cwd=copy.root).stdout


def test_a_task_gets_its_bos_token_and_keeps_its_own_limit(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    tokenizer = with_bos(copy, added=False)

    def first_line(question, start, count):
        prompt = np.array([[*start, *tokenizer(f"Question: {question}\nAnswer:").input_ids]])
        said = tokenizer.decode(tiny.greedy_tokens(copy.checkpoint, prompt, count)[0])
        return said.partition("<|endoftext|>")[0].partition("\n")[0].strip().removesuffix(".")

    question, answer = next(
        (word, said)
        for word in tiny.prose(3).split()
        if (said := first_line(word, [0], 32)).isprintable()
        and said not in (first_line(word, [0], 2), first_line(word, [], 32))
    )
    (copy.root / "said.jsonl").write_text(json.dumps({"question": question, "answer": answer}))
    (copy.model / "fp32/generation_config.json").write_text('{"max_new_tokens": 2, "eos_token_id": 0}')
    (row,) = ovbench.evaluate("models/tiny/fp32", tasks="said.jsonl", add_bos_token=True)
    assert (row["score"], row["task_settings"].split(", ")[-2]) == (1, "after BOS")

"""Models whose state or attention is unusual, through GenAI and through the server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ovbench
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        "gemma2",
        "phi3",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("granitemoehybrid", "gemma4_text", "ministral3")
        ),
    ],
)
def test_requests_side_by_side_get_transformers_answers(tmp_path, monkeypatch, start_server, family):
    monkeypatch.chdir(tmp_path)
    checkpoint = tiny.make_checkpoint(tmp_path / "m", family)
    (variant,) = ovbench.compress(checkpoint, "fp32")
    folder = ovbench.export(variant, inference_precision="f32", kv_dtype="f32")
    shutil.rmtree(variant)
    tokenizer = tiny.tokenizer_of(checkpoint)
    # They share their beginnings, and the second round finds them all in the cache.
    prompts = [tiny.prose(1, words).strip() for words in (20, 45, 46)] * 2
    with start_server(*tiny.command("serve", folder)) as running, ThreadPoolExecutor(3) as users:
        client = running.client()

        def answer(prompt):
            asked = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model=folder.name, **asked).choices[0].text

        answers = list(users.map(answer, prompts))
    for prompt, text in zip(prompts, answers, strict=True):
        (expected,) = tiny.greedy_tokens(checkpoint, np.array([tokenizer.encode(prompt)]), 8)
        assert text == tokenizer.decode(expected, skip_special_tokens=True)

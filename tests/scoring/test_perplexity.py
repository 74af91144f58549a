import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ovbench


def test_fp32_perplexity_matches_transformers(built, tmp_path):
    (row,) = ovbench.evaluate(
        built.model / "fp32", data=built.scoring, window=100, windows=3, results=tmp_path
    )
    tokens = AutoTokenizer.from_pretrained(built.checkpoint)(
        built.scoring.read_text(), return_tensors="pt"
    ).input_ids
    windows = tokens[0, :300].view(3, 100)
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(built.checkpoint)(windows, labels=windows).loss
    assert row["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert (row["phase"], row["text"], row["windows"], row["latency_ms"]) == (
        "quality",
        "scoring.txt",
        3,
        None,
    )


@pytest.mark.parametrize(
    ("options", "message"), [({"window": 4096}, "past the limit"), ({"windows": 9999}, "Too little text")]
)
def test_a_protocol_that_cannot_be_followed_is_refused(built, tmp_path, options, message):
    with pytest.raises(ovbench.InputError, match=message):
        ovbench.evaluate(built.model / "fp32", data=built.scoring, results=tmp_path, **options)

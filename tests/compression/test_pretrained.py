"""Quality on a real model, whose activations have the outliers that tiny random ones lack."""

import pytest

import ovbench
from ovbench.artifacts.variant import Variant
from ovbench.text.corpus import _python_manual

pytestmark = pytest.mark.slow


def test_w8a8_keeps_a_pretrained_models_perplexity(tmp_path):
    for purpose in ("calibration", "scoring"):
        (tmp_path / f"{purpose}.txt").write_text(_python_manual(purpose).content)
    dense, quantized = ovbench.compress(
        "distilbert/distilgpt2",
        "fp32,w8a8",
        out=tmp_path,
        calibration=tmp_path / "calibration.txt",
        set={"calibration.samples": 4, "calibration.length": 256},
    )
    rows = ovbench.evaluate(
        [dense, quantized],
        data=tmp_path / "scoring.txt",
        window=256,
        windows=4,
        reference=False,
        results=tmp_path,
    )
    assert rows[0]["perplexity"] < 150
    assert rows[1]["perplexity"] < 1.06 * rows[0]["perplexity"]
    assert rows[1]["weight_bytes"] < 0.4 * rows[0]["weight_bytes"]
    share = Variant.open(quantized).audit.int8_activation_share
    assert 0.2 < share < 1
    (row,) = ovbench.run(quantized, workload="step", context=8, seconds=0, rounds=1, results=tmp_path)
    assert row["int8_share"] == pytest.approx(share)

from ovbench.compression import duration
from ovbench.compression.recipe.loading import load_recipes
from ovbench.models.sizes import Sizes

SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}


def test_a_quick_w8a8_build_is_estimated_with_the_work_that_does_not_shrink_with_its_text(monkeypatch):
    monkeypatch.setattr(duration, "usable_cpus", lambda: 2)
    (quick,) = load_recipes(["w8a8"], {"calibration.samples": "8"})
    (plain,) = load_recipes(["int8"], {})
    # Two slow cores take about 130 s for the first.
    assert 55 < duration.build_seconds([quick.recipe], Sizes.of(SMOLLM2)) < 130
    assert duration.build_seconds([plain.recipe], Sizes.of(SMOLLM2)) < 25

import pytest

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


def estimate(monkeypatch, recipe, cpus=2, **overrides):
    monkeypatch.setattr(duration, "usable_cpus", lambda: cpus)
    (named,) = load_recipes([recipe], {f"calibration.{key}": str(value) for key, value in overrides.items()})
    return duration.build_seconds([named.recipe], Sizes.of(SMOLLM2))


@pytest.mark.parametrize(
    ("recipe", "seconds"), [("int8", 15), ("w8a8-dynamic", 65), ("w8a8-sparse50", 570), ("w4a8", 660)]
)
def test_an_estimate_is_within_a_factor_of_two_of_a_measured_build(monkeypatch, recipe, seconds):
    """The seconds are those of SmolLM2-135M on two EPYC cores."""
    assert seconds / 2 < estimate(monkeypatch, recipe) < seconds * 2


def test_it_grows_with_the_text_from_a_part_that_does_not_shrink(monkeypatch):
    few, more, most = (estimate(monkeypatch, "w8a8", samples=count) for count in (8, 16, 32))
    assert most - more == pytest.approx(2 * (more - few)) and more > few
    without_text = 2 * few - more
    assert without_text > 3 * estimate(monkeypatch, "int8")
    on_one_core = estimate(monkeypatch, "w8a8", 1, samples=16) - estimate(monkeypatch, "w8a8", 1, samples=8)
    assert on_one_core == pytest.approx(2 * (more - few))

from types import SimpleNamespace

import pytest

from ovbench.compression import duration
from ovbench.compression.recipe.differences import for_model
from ovbench.compression.recipe.loading import load_recipes
from ovbench.models.sizes import Sizes
from ovbench.system import pace

LLAMA = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SMALL, LARGE = (
    LLAMA | dict(zip(KEYS, sizes, strict=True)) for sizes in ((576, 1536, 30, 9, 3), (2048, 8192, 24, 32, 32))
)


def recipe_for(config, name, **overrides):
    (named,) = load_recipes([name], {f"calibration.{key}": str(value) for key, value in overrides.items()})
    return for_model(named.recipe, config)


def estimate(monkeypatch, config, name, speed=1, isa=("avx2",)):
    monkeypatch.setattr(duration, "this_machine", lambda: SimpleNamespace(isa=isa))
    monkeypatch.setattr(pace, "products_a_second", lambda: speed * 9e10)
    monkeypatch.setattr(pace, "steps_a_second", lambda: speed * 7e6)
    return duration.build_seconds([recipe_for(config, name)], Sizes.of(config))


@pytest.mark.parametrize(
    ("config", "name", "seconds"), [(LARGE, "w4a8", 390), (LARGE, "w8a8-sparse50", 2340)]
)
def test_an_estimate_is_near_a_measured_build_and_follows_the_machine(monkeypatch, config, name, seconds):
    """The seconds are those of SmolLM2 on two Zen 3 cores, which had this pace."""
    assert estimate(monkeypatch, config, name) == pytest.approx(seconds, rel=0.3)
    assert estimate(monkeypatch, config, name, 2) == pytest.approx(estimate(monkeypatch, config, name) / 2)


@pytest.mark.parametrize(("name", "is_quicker"), [("w4a8", False), ("w8a8-sparse50", True)])
def test_only_pruning_is_quicker_with_bfloat16(monkeypatch, name, is_quicker):
    with_bf16 = estimate(monkeypatch, LARGE, name, isa=["avx512_bf16"])
    assert (with_bf16 < estimate(monkeypatch, LARGE, name)) is is_quicker


def test_a_large_model_is_pruned_on_fewer_windows_unless_their_number_is_given():
    middling = LARGE | {"num_hidden_layers": 6}
    found = [recipe_for(config, "w8a8-sparse50").calibration.samples for config in (SMALL, middling, LARGE)]
    assert found == [72, 35, 16]
    assert recipe_for(LARGE, "w8a8-sparse50", samples=40).calibration.samples == 40
    assert "fewest_samples" not in recipe_for(SMALL, "w8a8-sparse50").settings()["calibration"]

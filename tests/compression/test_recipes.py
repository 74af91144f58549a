from typing import Literal

import pytest

from ovbench import InputError
from ovbench.compression import schemes
from ovbench.compression.recipe.loading import available_recipes, load_recipes
from ovbench.compression.schemes.base import Scheme
from ovbench.compression.settings import Building


def load(tmp_path, text, *overrides, encoding="utf-8"):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text.encode(encoding))
    return load_recipes([str(path)], Building.take({"set": overrides}).set)[0].recipe


def test_builtin_recipes_are_valid_and_described():
    recipes = load_recipes(list(available_recipes()))
    assert {"fp32", "w8a8", "w8a8-sparse70"} <= {named.name for named in recipes}
    assert all(named.recipe.description for named in recipes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pattern_is_not_read_as_a_time_of_day(tmp_path, encoding):
    prune = load(tmp_path, "prune:\r\n  pattern: 2:4\r\n", encoding=encoding).prune
    assert (prune.n_of_m, prune.sparsity) == ((2, 4), 0.5)


def test_a_percentage_is_a_fraction(tmp_path):
    assert load(tmp_path, "prune: {sparsity: 70%}").prune.sparsity == 0.7


def test_an_override_reaches_only_recipes_with_its_section():
    dense, sparse = load_recipes(
        ["fp32", "w8a8-sparse70"], {"prune.pattern": "2:4", "calibration.samples": "3"}
    )
    assert dense.recipe.settings() == {}
    assert (sparse.recipe.prune.sparsity, sparse.recipe.calibration.samples) == (0.5, 3)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            "description: x\nprune:\n  sparsty: 0.5\n",
            [],
            r"line 3: unknown key 'prune.sparsty'. Did you mean 'sparsity'",
        ),
        (
            "description: x",
            ["quantise.scheme=w8a8"],
            r"--set quantise.scheme=w8a8: .*Did you mean 'quantize'",
        ),
        ("prune: {sparsity: 70}", [], "prune.sparsity: .*less than 1"),
        ("prune: {sparsity: nan}", [], "prune.sparsity"),
        ("prune: {sparsity: 0.7, pattern: '2:4'}", [], "cannot give sparsity"),
        ("prune: {pattern: windowed}", [], "'prune.sparsity' is missing"),
        (
            "prune: {sparsity: 0.5}\nquantize: {scheme: nf4}",
            [],
            "line 2: quantize: .*not store pruned weights as zeros",
        ),
        (
            "prune: {sparsity: 0.5}\nquantize: {scheme: int4, symmetric: true, gptq: true}",
            [],
            "GPTQ would fill",
        ),
        ("recover: {epochs: 1}", [], "needs a prune section"),
        ("prune: 0.5", [], "'prune' is a section"),
        ("model: a\nmodel: b\n", [], "line 2: the key 'model' appears twice"),
        ("prune:\n\tsparsity: 0.5", [], "line 2: not valid YAML"),
        ("", [], "must hold lines"),
        ("a: &a [*a]", [], "levels"),
        ("description: x", ["calibration.samples"], "write KEY=VALUE"),
    ],
)
def test_errors_name_the_place_and_the_cause(tmp_path, text, overrides, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text, *overrides)


def test_unknown_recipe_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'w8a8-sparse70'"):
        load_recipes(["w8a8-sprase70"])


def test_a_new_scheme_or_key_changes_no_other_fingerprint(tmp_path, monkeypatch):
    class Ternary(Scheme):
        scheme: Literal["ternary"] = "ternary"
        threshold: float = 0.7
        later: int | None = None

    before = [named.recipe.settings() for named in load_recipes(list(available_recipes()))]
    monkeypatch.setattr(schemes, "SCHEMES", [*schemes.SCHEMES, Ternary])
    assert [named.recipe.settings() for named in load_recipes(list(available_recipes()))] == before
    assert load(tmp_path, "quantize: {scheme: ternary}").settings() == {
        "quantize": {"scheme": "ternary", "threshold": 0.7}
    }


def test_a_keyword_that_may_be_left_out_takes_any_case_too(tmp_path):
    (tmp_path / "mine.yaml").write_text("quantize: {scheme: INT8}\nruntime: {kernel: PACKED}\n")
    assert load_recipes([str(tmp_path / "mine.yaml")])[0].recipe.runtime.kernel == "packed"

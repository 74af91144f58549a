"""What a sweep does when its file, its inputs or its variants have changed."""

import shlex
import shutil
from pathlib import Path

import pytest

import ovbench
from ovbench import InputError
from ovbench.sweeping.running import open_sweep
from tests import tiny


def planned(file="sweep.yaml"):
    return [row["status"] for row in ovbench.sweep(file, dry_run=True)]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine.yaml", "int8", "fp16"),
        ("sweep.yaml", "rounds", "set: {quantize.scheme: fp16}\nrounds"),
        ("models/toy/model.yaml", "layers: 1", "layers: 2"),
    ],
)
def test_an_edit_plans_the_case_again_and_never_times_the_old_weights(toy, file, old, new):
    (before,) = ovbench.sweep("sweep.yaml")
    tiny.edit(file, old, new)
    assert planned() == ["planned"]
    assert "--force" in tiny.cli("sweep", "sweep.yaml", cwd=toy, expect=2).stderr
    assert ovbench.load_results() == [before]
    if file.startswith("models"):
        shutil.copy(before["result"], "results/sweep-sweep/kept.json")
        (after,) = ovbench.sweep("sweep.yaml", force=True)
        assert after["weight_bytes"] > 1.3 * before["weight_bytes"]
        assert planned() == ["ok"]
        assert Path("results/sweep-sweep/kept.json").exists()


def test_a_changed_text_plans_its_scores_again_and_seconds_do_not(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    Path("s.yaml").write_text("models: Tiny\nrecipes: fp32\ntiming: false\n")
    tiny.append("s.yaml", "evaluations: [{data: scoring.txt, window: 8, windows: 1}]")
    ovbench.sweep("s.yaml")
    tiny.append("s.yaml", "seconds: 7")
    assert planned("s.yaml") == ["ok"]
    for file in ("scoring.txt", "Tiny/config.json"):
        before = Path(file).read_text()
        tiny.append(file, " ")
        assert planned("s.yaml") == ["planned"]
        Path(file).write_text(before)
    tiny.edit("s.yaml", "scoring.txt", "scorign.txt")
    with pytest.raises(InputError, match="scorign"):
        ovbench.sweep("s.yaml")


def test_a_script_passes_set_only_where_the_sweep_applies_it(toy):
    tiny.edit("sweep.yaml", "[mine.yaml]", "[fp32, w8a8]\nset: {quantize.smooth_alpha: 0.6}\nbaseline: w8a8")
    tiny.append("sweep.yaml", "batch_sizes: [1, 2]\nexclude: [{recipes: W8A8, batch_sizes: 2}]")
    tiny.cli("sweep", "sweep.yaml", "--script", "all.bash", cwd=toy)
    both, alone = (
        shlex.split(line) for line in Path("all.bash").read_text().splitlines() if "ovbench run" in line
    )
    assert ("--set" in both, "--set" in alone, "--baseline" in alone) == (True, False, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("baseline: mnie", "Unknown baseline 'mnie'. Did you mean 'mine'"),
        ("exclude: [{recipes: mine}]", "line 7: Unknown recipe 'mine'. Did you mean 'mine.yaml'"),
        ("exclude: [{models: tyo}]", "line 7: Unknown model 'tyo'"),
    ],
)
def test_names_are_checked_before_any_work(toy, line, message):
    tiny.append("sweep.yaml", line)
    assert message in tiny.cli("sweep", "sweep.yaml", cwd=toy, expect=2).stderr


def test_another_baseline_plans_nothing_and_changes_the_speed_ups(toy):
    tiny.edit("sweep.yaml", "[mine.yaml]", "[mine.yaml, fp32]\nbaseline: fp32")
    before = ovbench.sweep("sweep.yaml")
    tiny.edit("sweep.yaml", "baseline: fp32", "baseline: MINE")
    assert planned() == ["ok", "ok"]
    after = ovbench.sweep("sweep.yaml")
    assert [row["latency_ms"] for row in after] == [row["latency_ms"] for row in before]
    assert after[1]["speedup"] == pytest.approx(1 / before[0]["speedup"])
    assert {row["baseline"] for row in ovbench.load_results()} == {"mine"}


def test_a_case_is_found_under_the_key_that_covered_its_baseline(toy):
    (entry,) = open_sweep("sweep.yaml")[0].entries
    (result,) = Path("results").glob("*/*/*/*.json")
    tiny.edit(result, entry.key, entry.key_with({"baseline": "fp23"}))
    tiny.edit(result, '"baseline": null', '"baseline": "fp23"')
    assert planned() == ["ok"]
    assert ovbench.sweep("sweep.yaml")[0]["baseline"] == "mine"
    assert planned() == ["ok"]


@pytest.mark.parametrize(
    "claim",
    [
        lambda: ovbench.compress("toy", "mine.yaml", set={"quantize.scheme": "fp16"}, force=True),
        lambda: ovbench.compress("toy", "mine.yaml"),
        lambda: Path("models/toy/mine/notes.txt").touch(),
    ],
    ids=["rebuilt", "asked for", "added to"],
)
def test_a_variant_that_the_user_has_claimed_is_not_deleted(toy, claim):
    Path("models/toy/.mine.built-by-sweep").touch()  # The first release's mark, which outlived a rebuild.
    claim()
    ovbench.sweep("sweep.yaml", delete_variants=True)
    assert Path("models/toy/mine/openvino_model.bin").exists()

"""A variant is what its name says, and a row is about the bytes that were timed."""

import json
import shutil
from pathlib import Path

import pytest

import ovbench
from ovbench import InputError
from ovbench.artifacts.locks import held
from ovbench.artifacts.variant import Variant
from ovbench.bench.request import Request
from ovbench.bench.running import check_request
from ovbench.bench.targets import orders
from ovbench.compression.recipe.loading import load_recipes
from ovbench.system import checksums
from tests import tiny
from tests.bench import playback

QUICK = {"engine": "playback", "workload": "step", "context": 8, "rounds": 1, "seconds": 0}
ALPHA = {"quantize.smooth_alpha": "0.6"}


@pytest.fixture(autouse=True)
def without_timing():
    with playback.registered():
        yield


def run(target, **keywords):
    return ovbench.run(target, **QUICK | keywords)


def test_set_adds_no_step_when_only_the_baseline_is_missing(toy):
    ovbench.compress("toy", "w8a8", set=ALPHA, force=True)
    shutil.rmtree("models/toy/fp32")
    baseline, quantized = run("toy", recipe="fp32,w8a8", set=ALPHA)
    assert (baseline["weight_bits"], baseline["recipe_changes"]) == (32, None)
    assert quantized["recipe_changes"] == "quantize.smooth_alpha=0.6"
    assert quantized["recipe_changes"] in quantized["notes"]
    assert " changed " in tiny.cli("report", quantized["result"], cwd=toy).stdout


def test_set_adds_no_step_in_recommend(copy, monkeypatch):
    class Enough(BaseException):
        pass

    def build(_, recipes, *__):
        asked.update({named.name: named.recipe.settings() for named in recipes})
        raise Enough

    asked = {}
    monkeypatch.setattr(orders, "make_variants", build)
    monkeypatch.setattr("ovbench.bench.targets.target.Target.variants", lambda *_: [])
    given = {"set": {"quantize.max_activation_error": 0.1}, "data": copy.scoring, "out": copy.root / "new"}
    with pytest.raises(Enough):
        ovbench.recommend(
            copy.checkpoint, objective="prefill", context=8, results=copy.root / "results", **given
        )
    assert asked["fp32"] == {}
    changed = {
        name for name, value in asked.items() if value.get("quantize", {}).get("max_activation_error") == 0.1
    }
    assert changed == {"w8a8"} and set(asked) == {"fp32", "int8", "w8a8", "w4a8"}


def test_one_recipe_on_two_models_still_takes_a_step_and_two_recipes_do_not(toy):
    keywords = {"set": {"prune.sparsity": 0.5}, "out": "other"}
    found, _, _ = check_request(
        ["tiny-llama", "mpt-7b"], Request.of(keywords | {"recipe": "int8"}, times=True)
    )
    assert [order.recipes[0].recipe.prune.sparsity for order in found] == [0.5, 0.5]
    with pytest.raises(InputError, match="applies to nothing: none of fp32, int8 has a prune step"):
        run("tiny-llama", recipe="fp32,int8", **keywords)


@pytest.mark.parametrize(
    ("recipes", "key", "message"),
    [
        ("w8a8", "quantise.smooth_alpha", "Did you mean 'quantize'"),
        ("fp32,w8a8", "quantize.smooth_alfa", "Did you mean 'smooth_alpha'"),
        (
            "int4",
            "quantize.smooth_alpha",
            "applies to nothing: it is a key of the schemes w8a8, w8a8-dynamic",
        ),
        ("fp32,w8a8", "quantize.group_size", "applies to nothing"),
        ("fp32,w8a8", "recover.epochs", "applies to nothing"),
    ],
)
def test_an_idle_or_misspelt_key_is_refused_by_every_command(toy, recipes, key, message):
    tiny.edit("sweep.yaml", "mine.yaml]", f"{recipes}]\nset: {{{key}: 2}}")
    for command in (("compress", "toy"), ("run", "toy"), ("eval", "toy"), ("recommend", "toy")):
        assert (
            message in tiny.cli(*command, "--recipe", recipes, "--set", f"{key}=2", cwd=toy, expect=2).stderr
        )
    assert message in tiny.cli("sweep", "sweep.yaml", cwd=toy, expect=2).stderr


def test_a_renamed_variant_is_marked_and_is_not_taken_for_its_recipe(toy):
    shutil.rmtree("models/toy/fp32")
    Path("models/toy/mine").rename("models/toy/fp32")
    assert "quantize.scheme=int8" in run("models/toy/fp32")[0]["recipe_changes"]
    with pytest.raises(InputError, match=r"scheme=int8.*--force"):
        run("toy", recipe="fp32")


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("mine.yaml", "int8", "fp16", "another recipe .*scheme=int8"),
        ("models/toy/model.yaml", "layers: 1", "layers: 2", "other weights"),
    ],
)
def test_an_edit_stops_the_run_until_it_is_forced(toy, file, old, new, cause):
    (before,) = run("toy", recipe="mine.yaml")
    tiny.edit(file, old, new)
    for target in ("toy", "models/toy"):
        with pytest.raises(InputError, match=f"{cause}.*--force"):
            run(target, recipe="mine.yaml")
    assert run("models/toy/mine")[0]["checksum"] == before["checksum"]
    Path("models/toy/mine/notes.txt").write_text("mine")
    (after,) = run("toy", recipe="mine.yaml", force=True)
    assert after["weight_bytes"] > 1.3 * before["weight_bytes"]
    assert Path("models/toy/mine/notes.txt").read_text() == "mine"


def test_other_settings_or_text_stop_the_run_and_a_budget_need_not_be_repeated(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    assert run("Tiny", recipe="w8a8", calibration="calibration.txt")[0]["status"] == "ok"
    with pytest.raises(InputError, match=r"other text \(calibration.txt\).*--force"):
        run("Tiny", recipe="w8a8", calibration="scoring.txt")
    for target in ("Tiny", "models/tiny", "models/tiny/w8a8"):
        with pytest.raises(InputError, match=r"samples=8.*--force"):
            run(target, set={"calibration.samples": 4})


def test_a_flipped_bit_is_refused_by_every_command_and_mended_by_force(toy):
    (before,) = run("models/toy/w8a8")
    tiny.flip_a_bit("models/toy/w8a8/openvino_model.bin")
    for command, status in (("run", 2), ("inspect", 1), ("export", 2), ("profile", 2)):
        assert (
            "changed since it was built"
            in tiny.cli(command, "models/toy/w8a8", cwd=toy, expect=status).stderr
        )
    with pytest.raises(InputError, match="checksum"):
        ovbench.compress("toy", "w8a8")
    assert run("models/toy/w8a8", force=True)[0]["checksum"] == before["checksum"]


def test_an_edited_graph_is_refused_and_a_lost_one_is_not(toy):
    tiny.append("models/toy/w8a8/graphs/stateful.xml", " ")
    with pytest.raises(InputError, match=r"stateful\.xml has changed"):
        run("models/toy/w8a8")
    shutil.rmtree("models/toy/w8a8/graphs")
    assert run("models/toy/w8a8")[0]["status"] == "ok"


@pytest.mark.parametrize("size", [0, 5, 64, 65, 128, 300])
def test_the_checksum_is_that_of_its_pieces(tmp_path, monkeypatch, size):
    from xxhash import xxh3_64

    monkeypatch.setattr(checksums, "_PIECE_BYTES", 64)
    monkeypatch.setattr(checksums, "_READ_BYTES", 16)
    content = tiny.prose(0)[:size].encode()
    (tmp_path / "file").write_bytes(content)
    pieces = b"".join(xxh3_64(content[at : at + 64]).digest() for at in range(0, size, 64))
    assert checksums.checksum(tmp_path / "file") == xxh3_64(pieces).hexdigest()


def test_a_variant_in_use_is_neither_replaced_nor_deleted(toy):
    with held(Path("models/toy/mine")) as variant:
        flags = ("--recipe", "fp16", "--name", "mine", "--force")
        assert "is in use" in tiny.cli("compress", "toy", *flags, cwd=toy, expect=2, env={}).stderr
        assert "is kept" in tiny.cli("sweep", "sweep.yaml", "--delete-variants", cwd=toy).stderr
        variant.require_unchanged()


def test_weights_that_another_program_replaces_fail_the_row(toy):
    def latency(_):
        shutil.copyfile("models/toy/fp32/openvino_model.bin", "models/toy/mine/openvino_model.bin")
        return 10

    with playback.registered(latency):
        (row,) = run("models/toy/mine")
    assert (row["status"], "changed during the run" in row["reason"]) == ("failed", True)


def test_keywords_take_any_letter_case(toy):
    Path("loud.yaml").write_text(
        "quantize: {scheme: INT8}\nprune: {method: SparseGPT, pattern: Windowed, sparsity: 0.5}"
    )
    Path("calm.yaml").write_text(Path("loud.yaml").read_text().lower())
    loud, calm = load_recipes(["loud.yaml", "calm.yaml"])
    assert loud.recipe == calm.recipe
    tiny.edit("models/toy/model.yaml", "llama", "Llama")
    flags = ("--engine", "Playback", "--workload", "STEP", "--seconds", 0, "--format", "JSON")
    done = tiny.cli("run", "toy", "--recipe", "FP32,W8A8", "--baseline", "W8a8", *flags, cwd=toy)
    assert [(row["variant"], row["baseline"]) for row in json.loads(done.stdout)] == [
        ("fp32", "w8a8"),
        ("w8a8", "w8a8"),
    ]
    done = tiny.cli("report", "--sort", "-Variant", "--filter", "ENGINE=playback", "--format", "CSV", cwd=toy)
    assert [line.split(",")[1] for line in done.stdout.splitlines()] == ["variant", "w8a8", "fp32"]


@pytest.mark.parametrize(
    ("stored", "model"),
    [
        ("meta-llama/Llama-3.2-1B", "llama-3.2-1b"),
        ("C:\\models\\Qwen2\\", "qwen2"),
        ("/cache/hub/models--org--Some-Model/snapshots/0123abcd", "some-model"),
        ("/tmp/tmpab12cd_4", "downloads"),
        ("/home/downloads/ov", "downloads"),
        ("", "downloads"),
    ],
)
def test_a_foreign_folder_is_named_by_its_config(toy, stored, model):
    folder = Path(shutil.copytree("models/toy/fp32", "downloads/ov"))
    (folder / "ovbench.json").unlink()
    tiny.edit(folder / "config.json", '"model_type"', f'"_name_or_path": {json.dumps(stored)}, "model_type"')
    assert Variant.open(folder).model == model
    assert Variant.open(folder.rename("models/toy/ov")).model == "toy"  # It is there to be compared.

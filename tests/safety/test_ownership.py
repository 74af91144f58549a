"""No command replaces or deletes a file that ovbench did not write."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import ovbench
from tests import tiny
from tests.chats import SCORING, TIMING
from tests.results.factory import generated


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "recommend m --recipe int8 --data chats.jsonl --output chats.jsonl",
        "recommend m --recipe int8 --data chats.jsonl --output new.md --output link.md",
        "report result.json --output m/config.json",
        "report result.json --output result.json",
        "report result.json --output pipe",
        "sweep sweep.yaml --script text.txt",
        "export models/m/int8 --out m --force",
        "export models/m/int8 --out models/m/fp32 --force",
        "compress m --recipe int8 --name theirs --force",
        "eval m --data chats.jsonl --data text.txt",
        "run models/m --recipe fp16 --out elsewhere",
    ],
)
def test_it_is_refused_before_any_work(chat_model, command):
    Path("result.json").write_text(generated("fp32", [10, 11]).result.model_dump_json())
    Path("sweep.yaml").write_text("models: m\nrecipes: fp32\n")
    os.mkfifo("pipe")
    Path("link.md").symlink_to("text.txt")
    shutil.copytree("models/m/fp32", "models/m/theirs", ignore=shutil.ignore_patterns("ovbench.json"))
    before = contents()
    tiny.cli(*shlex.split(command), cwd=chat_model, expect=2)
    assert contents() == before


def test_outputs_are_all_written_and_replaced_until_someone_edits_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("result.json").write_text(generated("fp32", [10, 11]).result.model_dump_json())
    Path("empty.csv").touch()
    command = shlex.split("report result.json --output a.md --output b.html --output empty.csv --plots plots")
    for _ in range(2):
        tiny.cli(*command, cwd=tmp_path)
    assert [Path(name).read_text()[:5].lower() for name in ("a.md", "b.html", "empty.csv")][1:] == [
        "<!doc",
        "model",
    ]
    assert "| fp32 |" in Path("a.md").read_text()
    tiny.append("a.md", "My conclusion.")
    assert "a.md exists" in tiny.cli(*command, cwd=tmp_path, expect=2).stderr
    assert Path("a.md").read_text().endswith("My conclusion.\n")


@pytest.mark.slow
def test_an_export_replaces_only_its_own_files(chat_model):
    def pasted():
        given = TIMING | SCORING | {"recipe": "fp32", "data": "text.txt", "draft": "off"}
        command = shlex.split(ovbench.recommend("models/m", **given).export_command)
        return Path(tiny.cli(*command[1:], cwd=chat_model).stdout.strip())

    folder = pasted()
    (folder / "my_app.py").write_text("mine")
    shutil.copytree("m", folder / "checkpoint")
    mine = {
        path: content
        for path, content in contents(folder).items()
        if {"my_app.py", "checkpoint"} & {*path.parts}
    }
    assert pasted() == folder and mine.items() <= contents(folder).items()
    tiny.append(folder / "generate.py", "# Mine too.")
    before = contents(folder)
    with pytest.raises(ovbench.InputError, match=r"generate\.py would be replaced"):
        ovbench.export("models/m/fp32", force=True)
    assert pasted() == folder.with_name(f"{folder.name}-2") and contents(folder) == before


@pytest.mark.exhaustive
def test_of_two_exports_to_one_folder_the_second_is_refused(chat_model):
    commands = [tiny.command("export", f"models/m/{name}", "--out", "out") for name in ("fp32", "int8")]
    both = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    codes = [process.wait() for process in both]
    assert sorted(codes) == [0, 2]
    assert Path("out/README.md").read_text().startswith(f"# m, {('fp32', 'int8')[codes.index(0)]}")


def test_a_rebuild_keeps_what_was_added_anywhere_in_a_variant(chat_model):
    added = [Path("models/m/int8", name) for name in ("notes.txt", "graphs/mine.xml", "graphs/plots/a.png")]
    for path in added:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    ovbench.compress("m", "int8", force=True)
    assert [path.read_text() for path in added] == ["mine"] * 3
    tiny.append("models/m/int8/chat_template.jinja", "{# Mine. #}")
    with pytest.raises(ovbench.InputError, match=r"chat_template\.jinja would be replaced"):
        ovbench.compress("m", "int8", force=True)


def test_a_sweep_that_repeats_a_case_keeps_what_was_put_beside_its_result(chat_model):
    Path("sweep.yaml").write_text(
        "models: m\nrecipes: fp32\nworkloads: step\ninput_lengths: 8\nrounds: 1\nseconds: 0\n"
    )
    (row,) = ovbench.sweep("sweep.yaml")
    (mine := Path(row["result"]).with_suffix(".inputs") / "mine.txt").write_text("mine")
    tiny.edit("m/generation_config.json", '"eos_token_id": 0', '"eos_token_id": 1')
    (again,) = ovbench.sweep("sweep.yaml")
    assert again["run"] != row["run"] and list(contents(Path(row["result"]).parent)) == [mine]

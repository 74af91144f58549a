import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

REPOSITORY = Path(__file__).parents[2]


def test_help_loads_no_heavy_library():
    heavy = {"numpy", "pydantic", "torch", "openvino", "rich"}
    code = f"import sys, ovbench.cli.main; print(*{heavy} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compress Tiny", "Give a --recipe"),
        ("compress Tiny --recipe w8a9", "Did you mean 'w8a8'"),
        ("compress ./nowhere --recipe fp32", "does not exist"),
        ("compress Tiny --recipe w8a8 --calibration nothing.txt", "Cannot read nothing.txt"),
        ("run models/tiny", "past the limit of tiny, 128 tokens"),
        ("run Tiny --out elsewhere --context 120", "Use --context 97 or less"),
        ("run models/tiny --workload genrate", "Did you mean 'generate'"),
        ("run models/tiny --batch 0", "--batch 0"),
        ("run models/tiny --context 8 --baseline fp64", "Unknown baseline"),
        ("run models/tiny --device cuda", "--engine torch"),
        ("run models/tiny --format xml", "Unknown format"),
        ("run models/tiny -- -m other.xml", "cannot be passed"),
        ("run models/tiny --load-config Tiny/config.json", 'no section "CPU"'),
        ("inspect models/tiny", "Name one of its variants: fp32, w8a8, w8a8-sparse70"),
        ("report nowhere", "does not exist"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(built, arguments, message):
    done = tiny.cli(*arguments.split(), cwd=built.root, expect=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize("file", ["openvino_model.xml", "openvino_model.bin"])
def test_a_truncated_ir_is_named(copy, file):
    path = copy.model / "w8a8" / file
    os.truncate(path, path.stat().st_size // 2)
    assert (
        f"{file} is truncated"
        in tiny.cli("run", "models/tiny", "--context", 8, cwd=copy.root, expect=2).stderr
    )


def test_inspect_audits_the_file_and_not_the_manifest(copy):
    audit = json.loads(
        tiny.cli("inspect", "models/tiny/w8a8-sparse70", "--format", "json", cwd=copy.root).stdout
    )
    assert (len(audit["layers"]), audit["recipe"]["prune"]["pattern"]) == (15, "windowed")
    with (copy.model / "w8a8-sparse70/openvino_model.bin").open("r+b") as weights:
        weights.seek(50_000)
        weights.write(b"\1" * 5000)
    done = tiny.cli("inspect", "models/tiny/w8a8-sparse70", cwd=copy.root, expect=1)
    assert "model.layers.0.mlp.down_proj" in done.stdout
    assert "have changed" in done.stderr


def test_the_help_of_a_decision_has_its_own_flags_and_defaults(tmp_path):
    text = " ".join(tiny.cli("recommend", "--help", cwd=tmp_path).stdout.split())
    assert "--workload W" not in text and "--context N Tokens" in text and "[default: builtin]" in text
    assert "--workload W" in tiny.cli("run", "--help", cwd=tmp_path).stdout


def test_shapes_list_and_doctor(built):
    shapes = tiny.cli("shapes", "models/tiny/fp32", "--context", 16, "--batch", 2, cwd=built.root).stdout
    assert shapes.startswith(
        "input_ids[2,1],attention_mask[2,16],position_ids[2,1],past_key_values.0.key[2,3,15,16],"
    )
    listing = tiny.cli("list", cwd=built.root).stdout
    assert all(name in listing for name in ("w8a8-sparse70", "smollm2-135m", "models/tiny/w8a8"))
    assert "INT8" in json.loads(tiny.cli("doctor", "--format", "json", cwd=built.root).stdout)["OpenVINO"]


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_outside_the_checkout_runs_the_main_job_with_the_kernel(built, tmp_path, way):
    if way == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
            cwd=REPOSITORY,
            check=True,
        )
    elif not (REPOSITORY / ".git").exists():
        pytest.skip("needs a clone")
    package = next(tmp_path.glob("*.whl"), f"git+{REPOSITORY.as_uri()}")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, package], cwd=tmp_path, check=True)
    builtin, env = tmp_path / "site/ovbench/builtin", {"PYTHONPATH": str(tmp_path / "site")}
    assert {path.name for path in (builtin / "models").rglob("*") if path.is_file()} == {"model.yaml"}
    (builtin / "recipes/only-here.yaml").write_text("quantize: {scheme: int8}")  # It proves which copy runs.
    scoring = ["--data", built.scoring, "--window", 16, "--windows", 2, "--no-reference"]
    timing = ["--context", 8, "--new-tokens", 3, "--rounds", 1, "--seconds", 0, "--kernel", "packed"]
    assert "only-here" in tiny.cli("list", cwd=tmp_path, env=env).stdout
    target = [built.checkpoint, "--recipe", "only-here"]
    if way == "git":  # pip makes the same wheel, and a build takes most of the time.
        target = [shutil.copytree(built.model / "w8a8", tmp_path / "models/tiny/w8a8")]
    flags = ["--workload", "generate", "--eval", "--format", "json"]
    rows = json.loads(tiny.cli("run", *target, *flags, *scoring, *timing, cwd=tmp_path, env=env).stdout)
    assert len(rows) == 2 and all(
        row["kernel_path"] and row["perplexity"] and row["latency_ms"] for row in rows
    )


AS_ON_WINDOWS = """
import multiprocessing.connection, os, signal, subprocess, sys, sysconfig
import filelock, numpy, psutil, pydantic, rich.console, typer  # These look at the real system.
sysconfig.get_config_vars()
sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
del signal.SIGKILL, signal.SIGSTOP, os.getuid, os.killpg, os.sched_getaffinity
from ovbench.cli.main import main
main()
"""


def test_windows_gets_a_clear_message_and_can_still_report(toy):
    def on_windows(*arguments):
        done = subprocess.run(
            [sys.executable, "-c", AS_ON_WINDOWS, *arguments], capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    code, said = on_windows("run", "tiny-llama")
    assert code == 2 and "Use WSL 2" in said, said
    for command in ("report", "list"):
        code, said = on_windows(command)
        assert code == 0 and "toy" in said, said

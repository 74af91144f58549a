import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

import ovbench
from tests import tiny
from tests.bench.test_run import TOOLS, run_script

QUICK = "rounds: 1\nseconds: 0\noutput_lengths: 4\nengines: openvino\n"


def offline(command, cwd, **environment):
    """In a network namespace that has loopback alone, as Ray and ClearML may look for other hosts."""
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and network namespaces")
    line = f"ip link set lo up && exec {shlex.join(map(str, command))}"
    done = subprocess.run(
        [*unshare, "sh", "-c", line],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.mark.slow
def test_a_killed_sweep_goes_on_with_nothing_lost_doubled_or_left_running(copy):
    (copy.root / "s.yaml").write_text(
        f"{QUICK}models: models/tiny\nrecipes: [fp32, w8a8]\ninput_lengths: [8, 16]\nthreads: 1\nproject: p\n"
        "evaluations: [{data: scoring.txt, window: 16, windows: 2}]"
    )
    victim = psutil.Popen(tiny.command("sweep", "s.yaml"), cwd=copy.root, stderr=subprocess.DEVNULL)
    while not (list(copy.root.glob("results/sweep-p/[!.]*/*/*.json")) and (children := victim.children())):
        assert victim.poll() is None
        time.sleep(0.05)
    victim.kill()
    victim.wait()
    _, alive = psutil.wait_procs(children, timeout=3)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    first = {path: path.read_bytes() for path in copy.root.glob("results/sweep-p/[!.]*/*/*.json")}

    rows = json.loads(tiny.cli("sweep", "s.yaml", "--format", "json", cwd=copy.root).stdout)
    assert all(path.read_bytes() == content for path, content in first.items())
    assert len(list(copy.root.glob("results/sweep-p/*/*/*.json"))) == 6
    timed = [row for row in rows if row["phase"] == "decode"]
    assert [(row["context"], row["variant"], row["paired"]) for row in timed] == [
        (n, v, True) for v in ("fp32", "w8a8") for n in (8, 16)
    ]
    assert all(row["perplexity"] and row["project"] == "p" and row["cpus"].isdecimal() for row in timed)
    script = copy.root / timed[0]["script"]
    assert "taskset -c" in script.read_text() or "numactl" in script.read_text()
    subprocess.run([TOOLS / "shellcheck", script], check=True)
    assert run_script(script).returncode == 0
    assert "6 done before, 0 skipped, 0 to run" in tiny.cli("sweep", "s.yaml", cwd=copy.root).stderr


def test_failures_are_classified_and_retried_and_only_built_variants_are_deleted(copy):
    (copy.root / "s.yaml").write_text(
        f"{QUICK}models: Tiny\nrecipes: [fp32, int8]\ninput_lengths: 8\ninclude: [{{models: nothing}}]"
    )
    shutil.rmtree(copy.model)
    copy.compress("fp32")
    places = {"out": copy.root / "models", "results": copy.root / "results"}
    rows = ovbench.sweep(copy.root / "s.yaml", time_limit=0.05, **places)
    assert [(row["status"], row["cause"]) for row in rows] == [("failed", "time limit")] * 2 + [
        ("skipped", None)
    ] * 2
    assert ovbench.sweep(copy.root / "s.yaml", **places) == rows
    retried = ovbench.sweep(copy.root / "s.yaml", retry_failed=True, delete_variants=True, **places)
    assert [row["status"] for row in retried] == ["ok"] * 4 + ["skipped"] * 2
    assert len(ovbench.load_results(places["results"])) == len(retried)
    assert [path.name for path in copy.model.glob("[!.]*")] == ["fp32"]


@pytest.mark.exhaustive
def test_clearml_gets_each_case_once_and_nothing_of_the_repository(copy):
    (copy.root / "s.yaml").write_text(
        f"{QUICK}models: models/tiny\nrecipes: [fp32, w8a8]\ninput_lengths: 8\nproject: p\nrun: r"
    )
    git = ["git", "-c", "user.name=n", "-c", "user.email=n@localhost"]
    (copy.root / "secret.py").write_text("committed")
    for command in ("init", "add secret.py", "commit -m first", "remote add origin /unpublished"):
        subprocess.run([*git, *command.split()], cwd=copy.root, check=True, capture_output=True)
    (copy.root / "secret.py").write_text("uncommitted")
    for _ in range(2):
        offline(
            tiny.command("sweep", "s.yaml", "--clearml"),
            copy.root,
            CLEARML_OFFLINE_MODE="1",
            CLEARML_CACHE_DIR=str(copy.root / "cache"),
        )
    sessions = [zipfile.ZipFile(path) for path in copy.root.glob("cache/offline/*.zip")]
    tasks = [json.loads(session.read("task.json")) for session in sessions]
    assert sorted(task["hyperparams"]["case"]["variant"]["value"] for task in tasks) == ["fp32", "w8a8"]
    assert all(task["project_name"] == "p" and task["name"].startswith("r tiny") for task in tasks)
    assert not any(
        any(
            (task.get("script") or {}).get(key)
            for key in ("diff", "repository", "entry_point", "requirements")
        )
        for task in tasks
    )
    assert b"decode tokens_per_s" in sessions[0].read("metrics.jsonl")
    assert any(name.endswith(".bash") for name in sessions[0].namelist())


@pytest.mark.exhaustive
def test_a_tracker_that_is_down_costs_one_wait_and_no_result(toy):
    tiny.edit("sweep.yaml", "input_lengths: 8", "input_lengths: [8, 9]")
    impatient = (
        "from ovbench.sweeping import tracking; from ovbench.cli.main import main; "
        "tracking._SECONDS_TO_START = 0; tracking._SECONDS_FOR_A_CASE = 5; main()"
    )
    server = {f"CLEARML_{part}_HOST": "http://127.0.0.1:8008" for part in ("API", "WEB", "FILES")}
    keys = {"CLEARML_API_ACCESS_KEY": "a", "CLEARML_API_SECRET_KEY": "b", "CLEARML_CACHE_DIR": str(toy / "c")}
    done = offline(
        [sys.executable, "-c", impatient, "sweep", "sweep.yaml", "--clearml"], toy, **server, **keys
    )
    assert done.stderr.count("Its server did not answer within 5 s") == 1
    assert [row["status"] for row in ovbench.load_results()] == ["ok", "ok"]
    assert not list(toy.glob("results/**/*.clearml"))


@pytest.mark.exhaustive
def test_ray_runs_a_lost_nodes_cases_again_and_sends_everything_back(copy):
    (copy.root / "s.yaml").write_text(
        f"{QUICK}models: models/tiny\nrecipes: fp32\ninput_lengths: [8, 12, 16]\nqueue: bench"
    )
    done = offline([sys.executable, Path(__file__).with_name("two_nodes.py")], copy.root)
    rows = json.loads((copy.root / "rows.json").read_text())
    assert [(row["context"], row["status"]) for row in rows[::2]] == [(8, "ok"), (12, "ok"), (16, "ok")]
    assert len(list(copy.root.glob("results/*/*/*/*.json"))) == 3
    assert all(os.access(copy.root / row["script"], os.X_OK) for row in rows)
    assert "worker was lost" in done.stderr
    assert len(list(copy.root.glob("node*/inputs/*/tiny/fp32"))) == 2

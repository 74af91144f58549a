"""Taking turns, with real workers."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import ovbench
from ovbench.bench.timing.loaded import Loaded
from ovbench.system import workers
from ovbench.system.errors import ProgramFailed
from tests import tiny
from tests.bench import playback

QUICK = {"context": 8, "new_tokens": 4, "seconds": 0, "rounds": 1}


def test_two_engines_share_cycles_one_runs_at_a_time_and_a_crash_costs_one_row(toy, monkeypatch):
    def turn(loaded, *asked):
        processes[loaded.trial] = psutil.Process(loaded._session.worker.process.pid)
        case = loaded.trial.result.case
        if (case.engine, case.variant, len(loaded.turns)) == ("openvino", "w8a8", 2):
            processes.pop(loaded.trial).send_signal(signal.SIGSEGV)
        deadline = time.monotonic() + 5  # A signal takes a moment.
        while time.monotonic() < deadline and {process.status() for process in processes.values()} != {
            psutil.STATUS_STOPPED
        }:
            time.sleep(0.001)
        states.update(process.status() for process in processes.values())
        return real_turn(loaded, *asked)

    processes, states, real_turn = {}, set(), Loaded.run
    monkeypatch.setattr(Loaded, "run", turn)
    rows = ovbench.run("toy", recipe="fp32,w8a8", engine="benchmark_app,openvino", workload="step", **QUICK)
    assert [row["cause"] for row in rows] == [None, None, None, "crash"]
    cycles = [
        json.loads(Path(row["result"]).read_text())["rounds"][0]["phases"]["step"]["cycles"]
        for row in rows[:3]
    ]
    assert cycles[0] == cycles[1] == cycles[2] and len(cycles[0]) == 5
    assert states == {psutil.STATUS_STOPPED}
    assert not any(process.is_running() for process in processes.values())


def test_a_worker_that_does_nothing_has_hung(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.4)
    with (
        workers.started_worker(
            "The sleeper", [sys.executable, "-c", "import time; time.sleep(60)"], tmp_path
        ) as worker,
        pytest.raises(ProgramFailed, match="The sleeper hung"),
    ):
        worker.call("anything")
    assert worker.process.poll() is not None


PAUSING = """
import os, sys, time, psutil
from ovbench.system.workers import started_worker
shell = os.getpid()
if os.fork() == 0:
    os.setpgid(0, 0)
    with started_worker("The sleeper", ["sleep", "60"], ".") as worker:
        worker.pause()
        while psutil.Process(worker.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        os.kill(shell, 9)
        time.sleep(0.5)
        print(psutil.Process(worker.process.pid).status())
else:
    os.wait()
"""


def test_a_run_in_the_background_outlives_its_shell_though_a_worker_is_paused():
    left = subprocess.run([sys.executable, "-c", PAUSING], capture_output=True, start_new_session=True)
    assert left.stdout.strip() == b"stopped"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_command_though_it_is_paused(toy, ending):
    flags = (
        "--recipe",
        "fp32,w8a8",
        "--workload",
        "step",
        "--context",
        8,
        "--seconds",
        600,
        "--format",
        "json",
    )
    command = psutil.Popen(
        tiny.command("run", "toy", *flags),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    paused, changes = None, 0
    while changes < 20:
        assert command.poll() is None
        now = {child for child in command.children() if child.status() == psutil.STATUS_STOPPED}
        paused, changes = now, changes + (now != paused)
        time.sleep(0.005)
    children = command.children()
    command.send_signal(ending)
    printed = command.communicate()[0]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=3)[1])
    if ending == signal.SIGINT:
        assert (command.returncode, [row["cut_short"] for row in json.loads(printed)]) == (130, [True, True])


def test_interleaving_gates_two_variants_or_two_folders(toy):
    def gate(*arguments, expect):
        flags = ("--engine", "playback", "--seconds", 1, "--format", "json")
        return json.loads(
            tiny.cli("compare", "--interleave", *arguments, *flags, cwd=toy, expect=expect).stdout
        )

    with playback.registered(lambda case: {"OLD": 20, "NEW": 21}[case.variant]):
        prefill, decode = gate("models/toy/fp32", "models/toy/w8a8", "--fail-slower", "3%", expect=1)
        assert (decode["variant"], decode["measure"], decode["verdict"]) == ("w8a8", "decode", "slower")
        assert decode["change_low"] < decode["change"] == pytest.approx(0.05) == prefill["change"]
        Path("other").mkdir()
        Path("models/toy/mine").rename("other/fp32")
        changes = gate("models/toy", "other", expect=1)
    assert [(change["variant"], change["fails"]) for change in changes] == [("fp32", False)] * 2 + [
        ("w8a8", True)
    ]
    assert (
        "Add --interleave"
        in tiny.cli("compare", "results", "results", "--context", 8, cwd=toy, expect=2).stderr
    )


def test_interleaving_scores_both_when_perplexity_is_gated(copy):
    flags = ("--workload", "step", "--context", 8, "--rounds", 1, "--seconds", 0, "--fail-slower", 10_000)
    scoring = (
        "--data",
        "scoring.txt",
        "--window",
        16,
        "--windows",
        2,
        "--fail-perplexity",
        0,
        "--format",
        "json",
    )
    done = tiny.cli(
        "compare", "--interleave", "models/tiny/fp32", "models/tiny/fp32", *flags, *scoring, cwd=copy.root
    )
    step, score = json.loads(done.stdout)
    assert step["change_low"] < step["change"] < step["change_high"]
    assert (score["measure"], score["change"]) == ("perplexity", 0)


LOSING_ITS_PAGES = """
import mmap, types
from ovbench.system.workers import answer_calls
with open("weights.bin", "rb") as file:
    weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(weights[::4096])
answer_calls(lambda: types.SimpleNamespace(idle_mb=int, lose=lambda: weights.madvise(mmap.MADV_DONTNEED)))
"""


def test_weights_that_the_system_takes_back_for_another_case_count_as_idle(tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(50_000_000))
    with workers.started_worker("It", [sys.executable, "-c", LOSING_ITS_PAGES], tmp_path) as worker:
        worker.call("idle_mb", False)
        worker.watch_reads()
        whole = worker.peak_rss_mb(reads_all=False)
        worker.call("lose")
        assert whole - worker.peak_rss_mb(reads_all=False) == pytest.approx(50, abs=2)

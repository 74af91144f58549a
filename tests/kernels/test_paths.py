"""Every path that ships, against the reference in check_kernel.cpp."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from ovbench.kernels import build
from ovbench.kernels.build import SOURCES, find_compiler, link_kernel
from ovbench.system.machine import this_machine

CHECK = (str(Path(__file__).with_name("check_kernel.cpp")), "-I", str(SOURCES))


def checked_paths(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split()


def build_for(architecture, folder):
    compiler = f"{architecture}-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which(f"qemu-{architecture}")):
        pytest.skip(f"needs {compiler} and qemu-user")
    link_kernel([compiler], architecture, CHECK, folder / "check", ["-static", "-pthread"])
    return folder / "check"


def test_native_paths_under_the_address_and_undefined_behaviour_sanitizers(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-O1"))  # Unrolled loops take long to instrument.
    compiler = [*find_compiler(), "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    link_kernel(compiler, platform.machine(), CHECK, tmp_path / "check", ["-pthread"])
    isa = set(this_machine().isa)
    needs = {"avx512-vnni": {"avx512bw", "avx512_vnni"}, "avx2": {"avx2"}, "plain": set()}
    checked = [path for path in checked_paths(tmp_path / "check") if not path.startswith("neon")]
    assert checked == [path for path, flags in needs.items() if flags <= isa]


def test_neon_with_and_without_dot_products(tmp_path):
    program = build_for("aarch64", tmp_path)
    assert checked_paths("qemu-aarch64", "-cpu", "neoverse-n1", program) == ["neon-dotprod", "neon", "plain"]
    assert checked_paths("qemu-aarch64", "-cpu", "cortex-a72", program) == ["neon", "plain"]


def test_one_x86_build_runs_with_and_without_avx2(tmp_path):
    program = build_for("x86_64", tmp_path)
    assert checked_paths("qemu-x86_64", "-cpu", "Haswell", program) == ["avx2", "plain"]
    assert checked_paths("qemu-x86_64", "-cpu", "Nehalem", program) == ["plain"]

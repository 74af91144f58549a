"""Every path that ships, against the reference in check_kernel.cpp."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import openvino
import pytest

from ovbench.artifacts.kernels import build
from ovbench.artifacts.kernels.build import SOURCES, find_compiler, kernel_library, link_kernel
from ovbench.system.machine import this_machine

pytestmark = pytest.mark.slow

CHECK = (str(Path(__file__).with_name("check_kernel.cpp")), "-I", str(SOURCES))


def checked_paths(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split()


@pytest.fixture
def quick_builds(monkeypatch):
    """The tests of the extension run the optimized build."""
    monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-Og", "-DOVBENCH_UNROLLED="))


def build_for(architecture, folder):
    compiler = f"{architecture}-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which(f"qemu-{architecture}")):
        pytest.skip(f"needs {compiler} and qemu-user")
    link_kernel([compiler], architecture, CHECK, folder / "check", ["-static", "-pthread"])
    return folder / "check"


def test_native_paths_and_damaged_matrices_under_the_sanitizers(tmp_path, quick_builds):
    compiler = [*find_compiler(), "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    link_kernel(compiler, platform.machine(), CHECK, tmp_path / "check", ["-pthread"])
    isa = set(this_machine().isa)
    needs = {
        "amx": {"amx_int8"},
        "avx512-vnni": {"avx512bw", "avx512_vnni"},
        "avx-vnni": {"avx_vnni"},
        "avx512": {"avx512bw"},
        "avx2": {"avx2"},
        "plain": set(),
    }
    checked = [path for path in checked_paths(tmp_path / "check", "damage") if not path.startswith("neon")]
    assert checked == [path for path, flags in needs.items() if flags <= isa]


def test_amx_avx512_and_vnni_through_simde(tmp_path, monkeypatch, quick_builds):
    if not Path("/usr/include/simde").exists() or platform.machine() != "x86_64":
        pytest.skip("needs libsimde-dev on x86")
    (tmp_path / "immintrin.h").symlink_to(Path(__file__).with_name("emulated_intrinsics.hpp"))
    *emulated, avx2 = build.VECTOR_UNITS["x86_64"]
    units = [
        (*(word for word in unit if not word.startswith("-m")), "-I", str(tmp_path)) for unit in emulated
    ]
    monkeypatch.setitem(build.VECTOR_UNITS, "x86_64", [*units, avx2])
    link_kernel(find_compiler(), "x86_64", (*CHECK, "-DEMULATED"), tmp_path / "check", ["-pthread"])
    assert checked_paths(tmp_path / "check") == ["amx", "avx512-vnni", "avx-vnni", "avx512"]


def test_neon_with_and_without_dot_products(tmp_path, quick_builds):
    program = build_for("aarch64", tmp_path)
    assert checked_paths("qemu-aarch64", "-cpu", "neoverse-n1", program) == ["neon-dotprod", "neon", "plain"]
    assert checked_paths("qemu-aarch64", "-cpu", "cortex-a72", program) == ["neon", "plain"]


@pytest.mark.parametrize(("cpu", "path"), [("Haswell", "avx2"), ("Nehalem", "plain")])
def test_one_x86_build_runs_with_and_without_avx2(cpu, path):
    if not shutil.which("qemu-x86_64") or platform.machine() != "x86_64":
        pytest.skip("needs qemu-user on x86")
    program = (
        "import ctypes, sys; library = [ctypes.CDLL(name) for name in sys.argv[1:]][-1]\n"
        "print(ctypes.CFUNCTYPE(ctypes.c_char_p)(('ovbench_sparse_path', library))().decode())"
    )
    wheel = Path(openvino.__file__).parent
    libraries = [*wheel.glob("libs/libtbb.so.*"), *wheel.glob("libs/libopenvino.so.*"), kernel_library()]
    assert checked_paths("qemu-x86_64", "-cpu", cpu, sys.executable, "-Sc", program, *libraries) == [path]

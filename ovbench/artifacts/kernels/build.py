"""Compiles the extension against the installed OpenVINO wheel, once for each version, source and compiler."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from ovbench.system.console import say
from ovbench.system.errors import Skipped
from ovbench.system.files import cache_folder, folder_lock, hash_file, hash_json
from ovbench.system.machine import usable_cpus
from ovbench.system.ownership import staged_folder

LIBRARY_NAME = "libovbench_sparse.so"
SOURCES = Path(__file__).parent / "csrc"

# No -ffast-math, which would change the floating-point mode of the process that loads the library.
# Without contraction, all paths give the same bits.
_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
_PORTABLE_UNITS = (
    "agreement.cpp", "index.cpp", "isa.cpp", "isa_plain.cpp", "pack_grouped.cpp", "pack_windowed.cpp",
    "product.cpp", "stages.cpp",
)  # fmt: skip
_AVX2, _DOT_PRODUCT = ("-mavx2", "-mfma", "-mf16c"), "-DOVBENCH_DOT_PRODUCT"
_AVX_VNNI, _AMX = "-mavxvnni", "-mamx-int8"  # From GCC 11 and Clang 12.
# Only these get instruction set flags, so the library runs on any CPU of its architecture.
VECTOR_UNITS: dict[str, list[tuple[str, ...]]] = {
    "x86_64": [
        ("isa_amx.cpp", *_AVX2, "-mavx512bw", "-mavx512vnni", "-mamx-tile", _AMX, _DOT_PRODUCT),
        ("isa_avx512.cpp", *_AVX2, "-mavx512bw", "-mavx512vnni", _DOT_PRODUCT),
        ("isa_avx512.cpp", *_AVX2, "-mavx512bw"),
        ("isa_avx2.cpp", *_AVX2, _AVX_VNNI, _DOT_PRODUCT),
        ("isa_avx2.cpp", *_AVX2),
    ],
    "aarch64": [("isa_neon.cpp",), ("isa_neon.cpp", "-march=armv8.2-a+dotprod", _DOT_PRODUCT)],
}
_REMEDY = (
    "Install a C++17 compiler (`apt install g++` or `dnf install gcc-c++`), or name one in CXX. "
    "--kernel stock needs none."
)

Unit = Sequence[str]  # A source file and its own flags.


class KernelUnavailable(Skipped):
    """ovbench's kernel cannot run here, or has nothing to do."""


def kernel_library() -> Path:
    compiler = find_compiler()
    made_by = [compiler, _run([*compiler, "--version"]), _FLAGS, VECTOR_UNITS]
    sources = {path.name: hash_file(path) for path in SOURCES.iterdir()}
    key = hash_json([sources, made_by, metadata.version("openvino"), platform.machine(), platform.libc_ver()])
    folder = cache_folder() / "kernels" / key[:16]
    if not (folder / LIBRARY_NAME).exists():
        with folder_lock(folder.with_name("building")):
            if not (folder / LIBRARY_NAME).exists():
                say("Compiling ovbench's kernel, once for this OpenVINO and compiler ...")
                with staged_folder(folder, LIBRARY_NAME.__eq__) as draft:
                    build_extension(compiler, draft / LIBRARY_NAME)
    return folder / LIBRARY_NAME


def find_compiler() -> list[str]:
    if platform.system() != "Linux":
        raise KernelUnavailable("ovbench's kernel builds on Linux only. Use --kernel stock.")
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"{named[0]}, named in CXX, was not found" if named else "no C++ compiler was found"
    raise KernelUnavailable(f"ovbench's kernel must be compiled, and {missing}. {_REMEDY}")


def build_extension(compiler: Sequence[str], library: Path) -> None:
    spec = importlib.util.find_spec("openvino")
    assert spec and spec.origin
    wheel = Path(spec.origin).parent
    linked = [next(wheel.glob(f"libs/{name}.so.*"), None) for name in ("libopenvino", "libtbb")]
    if not all(linked) or not (wheel / "include").is_dir():
        raise KernelUnavailable(
            f"The OpenVINO in {wheel} lacks the headers and libraries that ovbench's kernel builds against. "
            "Install its wheel with `pip install openvino`."
        )
    definitions = ("-DOV_THREAD=OV_THREAD_TBB", "-DIMPLEMENT_OPENVINO_EXTENSION_API")
    extension = (str(SOURCES / "extension.cpp"), *definitions, "-isystem", str(wheel / "include"))
    # No run path: whoever loads the library has loaded these two, wherever they lie.
    link_kernel(compiler, platform.machine(), extension, library, ["-shared", *map(str, linked)])


def link_kernel(
    compiler: Sequence[str], architecture: str, entry: Unit, output: Path, link_flags: Sequence[str]
) -> None:
    """Compile the kernel together with the unit that calls it."""
    ours: list[Unit] = [*VECTOR_UNITS.get(architecture, []), *((name,) for name in _PORTABLE_UNITS)]
    if any(_AVX_VNNI in unit for unit in ours) and not _takes(compiler, _AVX_VNNI):
        ours = [unit for unit in ours if not {_AVX_VNNI, _AMX} & set(unit)]
        compiler = [*compiler, "-DOVBENCH_OLD_COMPILER"]
    units = [entry, *((str(SOURCES / name), *flags) for name, *flags in ours)]
    objects = [output.with_name(f"{index}.o") for index in range(len(units))]
    commands = [
        [*compiler, *_FLAGS, "-c", *unit, "-o", str(path)] for unit, path in zip(units, objects, strict=True)
    ]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(_run, commands))
    _run([*compiler, *map(str, objects), *link_flags, "-o", str(output)])
    for path in objects:
        path.unlink()


def _takes(compiler: Sequence[str], flag: str) -> bool:
    return not subprocess.run([*compiler, flag, "-E", "-xc++", os.devnull], capture_output=True).returncode


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise KernelUnavailable(
            f"{command[0]} could not compile ovbench's kernel ({cause[-200:]}). {_REMEDY}"
        )
    return done.stdout

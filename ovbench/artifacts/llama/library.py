"""llama.cpp through llama-cpp-python's plain bindings. It aborts on some errors, so only children load it."""

import ctypes
import functools
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.system.errors import OvbenchError

_ERROR_LEVEL = 4
_errors: list[str] = []
log: list[str] = []


class Build(NamedTuple):
    version: str
    isa: list[str]  # In llama.cpp's names, with features such as REPACK.


def missing_extra() -> str | None:
    if find_spec("llama_cpp") and find_spec("gguf"):
        return None
    return "llama.cpp is not installed. In ovbench's clone, run `pip install '.[llama]'`."


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def _keep(level: int, text: bytes, _data: object) -> None:
    (_errors if level == _ERROR_LEVEL else log).append(text.decode(errors="replace"))


@functools.cache
def llama() -> Any:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # It would start a debugger.
    import llama_cpp

    llama_cpp.llama_log_set(_keep, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def this_build() -> Build:
    library = llama()
    version = f"llama.cpp {library.llama_version().decode()} in llama-cpp-python {library.__version__}"
    return Build(version, re.findall(r"(\w+) = 1\b", library.llama_print_system_info().decode()))


def failure(what: str) -> OvbenchError:
    """With the first cause that llama.cpp has logged."""
    cause = re.sub(r"^\w+: (error loading model: )?", "", _errors[0].strip()) if _errors else "no cause given"
    _errors.clear()
    return OvbenchError(f"llama.cpp cannot {what} ({cause[:300]}).")


def load_model(path: Path, *, vocabulary_only: bool = False) -> Any:
    """On the CPU, even in a build for a GPU, with its weights repacked for this CPU's kernels."""
    settings = llama().llama_model_default_params()
    no_devices = (ctypes.c_void_p * 1)()
    settings.devices, settings.n_gpu_layers = ctypes.addressof(no_devices), 0
    settings.use_extra_bufts, settings.vocab_only = True, vocabulary_only
    if not (model := llama().llama_model_load_from_file(os.fsencode(path), settings)):
        raise failure(f"load {path.name}")
    return model


def vocabulary_size(model: Any) -> int:
    return llama().llama_vocab_n_tokens(llama().llama_model_get_vocab(model))

"""Where an export may go, and which of the files there are an earlier export's."""

import functools
from pathlib import Path

from ovbench.system.errors import InputError
from ovbench.system.model_files import description_files
from ovbench.system.ownership import IsOwn, Ledger, files_in, require_replaceable

EXPORT = "export"  # In a ledger.
# Exports from before there were ledgers are known by their README, and their files by these names.
_OPENING_FACT = b"- This is OpenVINO IR with "
_MODELS = ("openvino_model", "openvino_tokenizer", "openvino_detokenizer", "batching/openvino_model")
_OTHERS = ("README.md", "generate.py", "serve.py", "config.json", "libovbench_sparse.so")


def usual_export_folder(model: str, variant: str, kernel: str) -> Path:
    return Path("exports", f"{model}-{variant}" + f"-{kernel}" * (kernel != "stock"))


def own_files_of_export(folder: Path) -> IsOwn:
    """As the folder is when it is first asked."""

    @functools.cache
    def known() -> IsOwn:
        ledger = Ledger(folder, EXPORT)
        return ledger.is_own if ledger.names else _unlisted_files(folder).__contains__

    return lambda name: known()(name)


def require_export_place(folder: Path, *, force: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not files_in(folder)):
        return
    written = (Ledger(folder, EXPORT).names or _unlisted_files(folder)) if folder.is_dir() else ()
    if not (force and written):
        remedy = "Pass --force to replace that export, or choose" if written else "Choose"
        raise InputError(f"{folder} exists already. {remedy} another --out.")
    require_replaceable(folder, written, own_files_of_export(folder))


def _unlisted_files(folder: Path) -> set[str]:
    readme = folder / "README.md"
    if not (readme.is_file() and _OPENING_FACT in readme.read_bytes()):
        return set()
    graphs = (f"{name}.{suffix}" for name in _MODELS for suffix in ("xml", "bin"))
    inner = (f"batching/{path.name}" for path in folder.glob("*config.json"))
    return {*graphs, *inner, *_OTHERS, *description_files(folder)}

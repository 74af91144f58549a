"""Finds the files that hold a checkpoint's weights, whatever they are called."""

import contextlib
import re
from pathlib import Path

from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object

PATTERNS = ("*.safetensors", "*.bin", "*.pt")
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|rng_state|openvino_|adapter_).*")
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")
_POINTER = b"version https://git-lfs"


def is_weights_name(name: str) -> bool:
    return not _NOT_WEIGHTS.fullmatch(name)


def weight_files(folder: Path) -> list[Path]:
    files = _named_files(folder) or next(
        (
            found
            for pattern in PATTERNS
            if (found := [path for path in sorted(folder.glob(pattern)) if is_weights_name(path.name)])
        ),
        [],
    )
    if not files:
        refuse_gguf(folder)
        raise InputError(
            f"{folder} has no weights (*.safetensors, *.bin or *.pt). Give a full PyTorch checkpoint."
        )
    for path in [*files, *_sibling_shards(files[0])]:
        if not path.exists():
            raise InputError(f"{path} is missing: the checkpoint lacks a shard. Download it again.")
        with path.open("rb") as stream:
            if stream.read(len(_POINTER)) == _POINTER:
                raise InputError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in {folder}."
                )
    return files


def has_weights(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        return bool(weight_files(folder))
    return False


def refuse_gguf(path: Path) -> None:
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        raise InputError(
            f"{path} is in the GGUF format, which `run` and `eval` measure as it is. "
            "For this, use the checkpoint that it was made from."
        )


def _named_files(folder: Path) -> list[Path]:
    settings = folder / "quantize_config.json"
    base_name = read_json_object(settings).get("model_file_base_name") if settings.exists() else None
    for stem in filter(None, ("model", "pytorch_model", base_name and Path(str(base_name)).name)):
        for suffix in (".safetensors", ".bin", ".pt"):
            if (folder / f"{stem}{suffix}").exists():
                return [folder / f"{stem}{suffix}"]
            if (index := folder / f"{stem}{suffix}.index.json").exists():
                return [
                    folder / name
                    for name in sorted(set(read_json_object(index).get("weight_map", {}).values()))
                ]
    return []


def _sibling_shards(path: Path) -> list[Path]:
    match = _SHARD.fullmatch(path.name)
    if not match or int(match[2]) == 0:
        return []
    return [
        path.with_name(f"{match[1]}{index:0{len(match[2])}}{match[3]}")
        for index in range(1, int(match[4]) + 1)
    ]

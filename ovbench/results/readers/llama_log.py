"""What the lines that llama.cpp's tools print at their start say of the model and the machine."""

import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.results.fields import Keys
from ovbench.results.readers.common import blank_row, model_name

GGUF_TYPE = re.compile(r"[-._ ]((?:I?Q\d|TQ\d|B?F(?:16|32)|MXFP4)\w*)", re.IGNORECASE)
_LOADED = re.compile(r"loaded meta data with \d+ key-value pairs and \d+ tensors from (.+?\.gguf)")
_NAMED = re.compile(r"""(?:\s-m|--model)[ =]["']?([^\s"']+\.gguf)""")
_DEVICES = {"ggml_cuda_init": "cuda", "ggml_metal": "metal", "ggml_vulkan": "vulkan", "ggml_sycl": "sycl"}


def model_of(file: str) -> str:
    return GGUF_TYPE.split(file)[0].removesuffix("-hf")


def runs_in(path: Path, text: str, tool: str) -> Iterator[tuple[Keys, str]]:
    """The text of each model's run, with its row so far. Where no line names the model, the file does."""
    names = list(_LOADED.finditer(text)) or list(_NAMED.finditer(text))
    starts = [(0, path.stem), *((name.start(), name[1]) for name in names)]
    backend = next((device for mark, device in _DEVICES.items() if mark in text), None)
    for (start, name), (end, _) in zip(starts, [*starts[1:], (len(text), "")], strict=True):
        part, file = text[start:end], model_name(name).removesuffix(".gguf")
        layers = re.search(r"offloaded (\d+)/", part) or re.search(r'n_gpu_layers"? ?[=:] (0)\b', part)
        build = re.search(r"\bbuild\s*[:=] \d+ \((\w+)\)", text)
        row = blank_row(path, tool) | {
            "model": model_of(file),
            "variant": ["unknown", *map(str.upper, GGUF_TYPE.findall(file))][-1],
            "device": layers and ("cpu" if layers[1] == "0" else backend),
            "tool_version": build and build[1],
        }
        yield row, part

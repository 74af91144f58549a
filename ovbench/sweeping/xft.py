"""xFasterTransformer's lists of benchmark commands. They are read as text, and never run."""

import shlex
from pathlib import Path

from ovbench.sweeping.matrix import Axes, Part, Sweep, require_within_limit
from ovbench.system.errors import InputError, suggest

COMMAND = "run_benchmark.sh"
_FLAGS = {
    "-m": "--model_name", "-d": "--dtype", "-kvd": "--kv_cache_dtype", "-i": "--iter", "-w": "--warmup",
    "-in": "--input_tokens", "-out": "--output_tokens", "-bs": "--batch_size", "-s": "--sockets",
    "-b": "--beam_width", "-mp": "--model_path", "-tp": "--token_path", "-c": "--csv",
}  # fmt: skip
_DEFAULTS = {
    "-d": "bf16",
    "-kvd": "fp16",
    "-i": "3",
    "-in": "32",
    "-out": "32",
    "-bs": "1",
    "-s": "1",
    "-b": "1",
}
_LEAST = {"-i": 1, "-in": 2, "-out": 2, "-bs": 1, "-s": 1, "-b": 1}
_CACHE_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "u8"}
_RECIPES = {"w8a8": "w8a8-dynamic"}  # Its w8a8 scales each token at run time.


def is_case_list(text: str) -> bool:
    return any(
        COMMAND in line.partition("#")[0] and ": " not in line.partition("#")[0] for line in text.splitlines()
    )


def read_case_list(path: Path, text: str, overrides: Axes) -> Sweep:
    parts = []
    require_within_limit(path, text.count(COMMAND))
    pending = ""
    for number, line in enumerate(text.splitlines(), start=1):
        line, pending = pending + line, ""
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            pending = line[:-1]
        elif COMMAND in line.partition("#")[0]:
            place = f"{path}, line {number}"
            values = _read_line(line, place)
            rounds = {"rounds": values.pop("rounds")}
            axes = {name: (value,) for name, value in values.items()} | overrides
            parts.append(Part(axes, f"{place}: -d", keywords=rounds))
    return Sweep(path, parts)


def _read_line(line: str, place: str) -> dict[str, object]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        raise InputError(f"{place}: a quote is not closed.") from None
    words = words[next(index for index, word in enumerate(words) if COMMAND in word) + 1 :]
    short = {name: flag for flag, long in _FLAGS.items() for name in (flag, long)}
    values = dict(_DEFAULTS)
    for index in range(0, len(words), 2):
        if words[index] not in short:
            raise InputError(f"{place}: unknown flag '{words[index]}'. {suggest(words[index], _FLAGS)}")
        if index + 1 == len(words) or words[index + 1] in short:
            raise InputError(f"{place}: {words[index]} has no value.")
        values[short[words[index]]] = words[index + 1]
    if "-m" not in values:
        raise InputError(f"{place}: -m, the model, is missing.")
    for flag, least in _LEAST.items():
        if not values[flag].isdecimal() or int(values[flag]) < least:
            raise InputError(f"{place}: {flag} {values[flag]}: give a whole number, {least} or more.")
    if int(values["-b"]) > 1:
        raise InputError(f"{place}: -b {values['-b']}: ovbench times greedy decoding only. Remove the line.")
    if values["-kvd"].lower() not in _CACHE_TYPES:
        raise InputError(
            f"{place}: -kvd {values['-kvd']} is not known. {suggest(values['-kvd'], _CACHE_TYPES)}"
        )
    counts = {"context": "-in", "new_tokens": "-out", "batch": "-bs", "sockets": "-s", "rounds": "-i"}
    return {
        "model": values["-m"],
        "recipe": "_".join(_RECIPES.get(part, part) for part in values["-d"].lower().split("_")),
        "engine": "openvino",  # It runs hybrids too, so all of a list can be compared.
        "kv_dtype": _CACHE_TYPES[values["-kvd"].lower()],
        **{name: int(values[flag]) for name, flag in counts.items()},
    }

"""A case as a command of llama.cpp's own benchmarks."""

from pathlib import Path

from ovbench.artifacts.llama.contents import whole_name
from ovbench.artifacts.llama.gguf_file import GgufFile
from ovbench.engines.commands import Argument, Command, Figure, Program
from ovbench.results.schema import Case
from ovbench.system.files import relative_path

_REMEDY = "It comes with llama.cpp, not with llama-cpp-python."
_REPETITIONS = "3"


def bench_commands(case: Case, file: GgufFile, folder: Path) -> tuple[Program, list[Command]]:
    assert case.batch and case.context
    cached, new = (case.context, case.new_tokens - 1) if case.new_tokens else (case.context - 1, 1)
    decoding = "decode" if case.new_tokens else "step"
    shared: list[list[Argument]] = [
        ["-m", _without_commas(file, folder)],
        ["-t", str(case.threads)],
        ["-ctk", str(case.kv_dtype), "-ctv", str(case.kv_dtype)],
        ["-fa", "1" if case.runtime.attention == "flash" else "0"],
        ["-ngl", "0", "-dev", "none"],
    ]
    if case.batch > 1:
        lengths = ["-npp", str(cached), "-ntg", str(new), "-npl", str(case.batch)]
        room = ["-c", str(case.batch * (cached + new))]
        comment = "llama-bench runs one sequence only. S_PP is the prompts' tokens/s, and S_TG decoding's."
        program = Program("llama-batched-bench", "LLAMA_BATCHED_BENCH", None, _REMEDY)
        seconds = {"prefill": "$6", decoding: f"$8 / {new}"} if case.new_tokens else {decoding: "$8"}
        figures = [
            Figure(phase, f"awk -F'|' '$2 + 0 > 0 {{ print 1000 * {spent} }}'")
            for phase, spent in seconds.items()
        ]
        return program, [Command(comment, [*shared, lengths, room], figures)]
    shared.append(["-r", _REPETITIONS])
    prefill = Command(
        f"Prefill: {cached} tokens on an empty cache.",
        [*shared, ["-p", str(cached), "-n", "0"]],
        [_figure("prefill", cached)],
    )
    decode = Command(
        f"Decode: {new} after {cached} cached tokens.",
        [*shared, ["-p", "0", "-n", str(new), "-d", str(cached)]],
        [_figure(decoding, 1)],
    )
    return Program("llama-bench", "LLAMA_BENCH", None, _REMEDY), [prefill, decode] if case.new_tokens else [
        decode
    ]


def _figure(phase: str, tokens: int) -> Figure:
    """Its table ends in tokens a second."""
    return Figure(phase, f"awk -F'|' '/[|] +(pp|tg)[0-9]/ {{ print {1000 * tokens} / $(NF-1) }}'")


def _without_commas(file: GgufFile, folder: Path) -> Argument:
    """llama-bench takes a comma for the start of another model, so such a file is reached through links."""
    if "," not in relative_path(file.path.parent, folder) + file.path.name:
        return file.path
    links = [folder / f"model{part.name.removeprefix(whole_name(part))}" for part in file.parts]
    for link, part in zip(links, file.parts, strict=True):
        link.unlink(missing_ok=True)
        link.symlink_to(relative_path(part, folder))
    return links[0].name

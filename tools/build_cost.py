"""Runs one `ovbench compress`, and prints its time, peak memory and disk beside ovbench's own estimate.

With --checkpoint-of CARD, it first writes that card as a sharded bf16 checkpoint, to show the path that
real weights take at that size.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ovbench.system.console import format_bytes

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def write_checkpoint(card: str, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer

    from ovbench.models.architecture import instantiate
    from ovbench.models.source import resolve_source
    from ovbench.models.synthetic import SyntheticWeights

    tokenizer, config = AutoTokenizer.from_pretrained(TOKENIZER), resolve_source(card).config
    config |= {"vocab_size": max(config["vocab_size"], len(tokenizer))}  # Each token needs its row.
    with torch.device("meta"):
        model = instantiate(None, config, card, False, torch.bfloat16)
    model.tie_weights()
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights, files = SyntheticWeights(), {}
    for name, parameter in model.named_parameters():
        weights.require(name, tuple(parameter.shape))
        files[name] = f"model-{int((re.findall(r'[0-9]+', name) or [0])[0]) // 2:05}.safetensors"
    for shard in set(files.values()):
        save_file(
            {name: weights.read(name).bfloat16() for name in files if files[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def peak_memory(build: subprocess.Popen) -> tuple[int, int]:
    """Of all its processes together, without and with mapped files. rusage misses the fork server's."""
    private = resident = 0
    while build.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            found = [process.memory_info() for process in psutil.Process().children(recursive=True)]
            private = max(private, sum(memory.rss - memory.shared for memory in found))
            resident = max(resident, sum(memory.rss for memory in found))
        time.sleep(0.05)
    return private, resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--checkpoint-of", metavar="CARD", help="Write the checkpoint into SOURCE, and stop.")
    options, flags = parser.parse_known_args()
    if options.checkpoint_of:
        write_checkpoint(options.checkpoint_of, Path(options.source))
        return
    started, estimate = time.perf_counter(), "none"
    command = [sys.executable, "-m", "ovbench", "compress", options.source, "--force", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as build:
        peaks = ThreadPoolExecutor().submit(peak_memory, build)
        for line in build.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            estimate = line.strip() if line.startswith("This takes about") else estimate
        paths = build.stdout.read().splitlines()
    if build.returncode:
        sys.exit(build.returncode)
    private, resident = map(format_bytes, peaks.result())
    disk = sum(path.lstat().st_size for made in map(Path, paths) for path in (made, *made.rglob("*")))
    print(
        f"{time.perf_counter() - started:.0f} s, {private} of memory ({resident} with mapped files), "
        f"{format_bytes(disk)} of disk."
    )
    print(f"The estimate: {estimate}")


if __name__ == "__main__":
    main()

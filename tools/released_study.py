"""Makes the study that tests/released holds every later ovbench against.

    python tools/released_study.py COMMIT

It checks COMMIT out in a scratch folder, runs that ovbench with this environment's libraries, and writes
tests/released/COMMIT.tar.xz: variants, GGUF files, results of every workload, finished sweeps, packed
exports, and the recipes. The commands below are those of the newest release.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
LARGEST_ARCHIVE = 3_000_000
QUICK = "--context 8 --new-tokens 3 --seconds 0"
SCORING = "--eval --data scoring.txt --window 16 --windows 2"
SETTINGS = "--set calibration.samples=4 --set calibration.length=32 --set quantize.max_activation_error=0.2"
FILES = {
    "mine.yaml": "quantize: {scheme: int4, group_size: 32, symmetric: true, smooth_alpha: 0.6}\n",
    "models/toy/model.yaml": """variants: [w8a8]
config: {model_type: llama, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1,
  num_attention_heads: 2, vocab_size: 64, max_position_embeddings: 64}
""",
    "sweep.yaml": """project: study
models: [toy]
recipes: [fp16, mine.yaml]
engines: [benchmark_app, openvino, torch]
workloads: [step, generate]
input_lengths: 8
output_lengths: 3
rounds: 1
seconds: 0
baseline: fp16
exclude: [{engines: torch, workloads: generate}, {engines: benchmark_app, workloads: generate}]
include:
  - {models: Tiny, recipes: w8a8-sparse70, engines: openvino, workloads: generate,
     kv_dtypes: int8, threads: 1}
  - {recipes: fp16, engines: openvino, workloads: step, input_lengths: 4096}
""",
    "scores.yaml": """models: Tiny
recipes: [fp32, w8a8-sparse70]
timing: false
calibration: calibration.txt
set: {calibration.samples: 4, calibration.length: 32, quantize.max_activation_error: 0.2}
evaluations: [{data: scoring.txt, window: 16, windows: 2}]
""",
    "serving.yaml": """models: Tiny
recipes: fp32
workloads: serve
users: 2
prompts: chats.jsonl
requests: 4
rounds: 1
seconds: 0
""",
    "xft.txt": "bash run_benchmark.sh -m toy -d fp16 -kvd int8 -i 1 -in 8 -out 3 -s 1\n",
}
COMMANDS = (
    f"compress Tiny --recipe fp32,w8a8,w8a8-sparse70 --calibration calibration.txt {SETTINGS}",
    "compress toy --recipe w8a8,w8a8-dynamic,bf16,int8,keep",
    "compress toy --recipe nf4 --set quantize.group_size=32",
    f"run models/tiny {QUICK} --rounds 2 {SCORING}",
    f"run models/tiny --recipe fp32 --engine openvino,torch --torch-mode dynamic {QUICK} --rounds 1",
    "sweep sweep.yaml",
    "sweep scores.yaml",
    "sweep xft.txt",
    "sweep serving.yaml",
    f"compress Tiny --recipe w8a8 --name chatty --calibration chats.jsonl {SETTINGS}",
    "eval models/tiny/chatty --data chats.jsonl --window 64 --kernel stock,packed",
    f"run Tiny --recipe fp32 --gguf Q8_0,Q4_0 --workload generate {QUICK} --rounds 1 {SCORING}",
    f"run models/tiny/w8a8 --workload serve --users 1,2 --requests 4 {QUICK} --kernel stock,packed",
    "export models/tiny/chatty --kernel packed --out export-packed",
    "export models/tiny/w8a8-sparse70 --kernel sparse --out export",
)
# Printed by the released code, so that the list owes nothing to today's.
DESCRIBE = """
import json
from ovbench.compression.recipe.loading import available_recipes, load_recipes

recipes = {named.name: named.recipe.settings() for named in load_recipes(list(available_recipes()))}
print(json.dumps({"recipes": recipes}))
"""
PREPARE = """
import json
from pathlib import Path
from tests import tiny
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
tiny.make_checkpoint(Path("Tiny"), "llama", config=sizes)
Path("Tiny/chat_template.jinja").write_text(
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
with open("chats.jsonl", "w") as chats:
    for seed in range(24):
        turns = {"user": tiny.prose(seed, 3) + "zebra", "assistant": tiny.prose(100 + seed, 4)}
        print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}), file=chats)
Path("calibration.txt").write_text(tiny.prose(1, 600))
Path("scoring.txt").write_text(tiny.prose(2, 600))
"""


def make_study(code: Path, study: Path) -> None:
    def python(*arguments: str) -> str:
        environment = os.environ | {"PYTHONPATH": str(code)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=study, env=environment, text=True)

    for name, text in FILES.items():
        (study / name).parent.mkdir(parents=True, exist_ok=True)
        (study / name).write_text(text)
    python("-c", PREPARE)
    for command in COMMANDS:
        python("-m", "ovbench", *command.split())
    (study / "rows.json").write_text(python("-m", "ovbench", "report", "--format", "json"))
    (study / "interface.json").write_text(json.dumps(json.loads(python("-c", DESCRIBE)), indent=1))


def portable(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The kernel's library is for one kind of machine, and the tests compile their own."""
    return None if member.name.endswith((".so", ".lock")) else member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    archive = REPOSITORY / "tests/released" / f"{commit}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        code, study = Path(scratch, "code"), Path(scratch, "study")
        subprocess.run(["git", "clone", "--quiet", REPOSITORY, code], check=True)
        subprocess.run(["git", "-C", code, "checkout", "--quiet", commit], check=True)
        # Scripts name the programs that ran. Through this link, they hold no path of the clone.
        (Path(scratch) / "environment").symlink_to(sys.prefix)
        sys.executable = f"{scratch}/environment/bin/python"
        make_study(code, study)
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(study, ".", filter=portable)
    assert archive.stat().st_size <= LARGEST_ARCHIVE
    print(archive)


if __name__ == "__main__":
    main()

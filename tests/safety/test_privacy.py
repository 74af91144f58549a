"""Nothing that people pass on holds their text, its tokens or their paths."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.chats import SCORING, TIMING, chat, flags, save, some_chats

WORD = "Zebulon"
SWEEP = """models: m
recipes: fp32
workloads: serve
users: 1
requests: 2
rounds: 1
seconds: 0
prompts: chats.jsonl
evaluations: [{data: chats.jsonl, windows: 2}, {data: text.txt, window: 32, windows: 2}]
"""


@pytest.mark.llama
def test_no_command_writes_a_planted_word(chat_model):
    records = [{"messages": messages} for messages in some_chats(40, f"{WORD} ")]
    save("chats.jsonl", [*records, {"messages": chat(f"{WORD} refuse", "no")}])
    tiny.edit(
        "m/chat_template.jinja",
        "{{ m.role }}",
        "{{ raise_exception(m.content) if 'refuse' in m.content }}{{ m.role }}",
    )
    Path("text.txt").write_text(f"{WORD} " * 200)
    save("task.jsonl", [{"question": WORD, "choices": [WORD, "b"], "answer": 0}] * 2)
    Path("sweep.yaml").write_text(SWEEP)
    given, printed = set(Path().rglob("*")), []

    def run(command, *keywords):
        printed.append(tiny.cli(*shlex.split(command), *flags(*keywords), cwd=chat_model))
        return printed[-1]

    small = "--set calibration.samples=2 --set calibration.length=64 --set quantize.max_activation_error=0.2"
    run(f"compress m --recipe w8a8,fp32,int8 --gguf Q4_0 --calibration chats.jsonl {small}")
    scored = run("eval m --recipe int8 --data text.txt --tasks task.jsonl --format json", SCORING)
    assert re.search(rf"int8 continues '.*{WORD}", scored.stderr)
    run("eval m --recipe w8a8 --gguf Q4_0 --data chats.jsonl", SCORING)
    served = run(
        "run models/m/int8 --workload serve --users 1 --requests 2 --prompts chats.jsonl --format json"
    )
    run(
        "recommend m --recipe int8 --kernel stock --data chats.jsonl --output a.md --output b.html",
        TIMING,
        SCORING,
    )
    run("sweep sweep.yaml --script all.bash")
    run("sweep sweep.yaml")
    run("export models/m/int8")
    run("report --details --output r.md --output r.html --output r.csv --output r.json --plots plots")

    tokens = AutoTokenizer.from_pretrained("m")(WORD).input_ids
    planted = re.compile("|".join([WORD[1:], r",\s*".join(map(str, tokens))]).encode())
    written = [path for path in set(Path().rglob("*")) - given if path.is_file()]
    assert len(written) > 60 and not [path for path in written if planted.search(path.read_bytes())]
    assert not any(WORD in done.stdout for done in printed)

    (row,) = json.loads(served.stdout)
    assert "1 record of chats.jsonl" in row["notes"] and row["prompts"] in Path(row["script"]).read_text()
    again = subprocess.run([row["script"]], capture_output=True, text=True, check=True)
    assert json.loads(again.stdout)["prompt_tokens"] == row["prompt_tokens"]
    save("chats.jsonl", records[1:])
    assert "has changed since" in subprocess.run([row["script"]], capture_output=True, text=True).stdout


def test_an_export_holds_only_what_the_model_needs_and_no_path(chat_model):
    code = {"train.py": "", "modeling.py": "from .parts import a\n", "parts.py": "", "notes.jinja": ""}
    for name, text in code.items():
        Path("m", name).write_text(text)
    config = json.loads(Path("m/config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    Path("m/config.json").write_text(json.dumps(config))
    tiny.cli("compress", "m", "--recipe", "int8", "--force", cwd=chat_model)
    folder = Path(tiny.cli("export", "models/m/int8", cwd=chat_model).stdout.strip())
    assert {name for name in code if (folder / name).exists()} == {"modeling.py", "parts.py"}
    files = filter(Path.is_file, folder.rglob("*"))
    assert not [path for path in files if str(chat_model.parent).encode() in path.read_bytes()]

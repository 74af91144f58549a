"""The guides' commands run on a tiny model, from the decision to the server and beyond."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[2]
ONE_ROUND = "--rounds 1 --seconds 0"
QUICK = {
    "recommend": f"{ONE_ROUND} --draft off --baseline bf16 --max-perplexity-increase 900% "
    "--set calibration.samples=2",
    "run": "--seconds 0 --time-budget 3 --context 64",
    "compare": f"{ONE_ROUND} --fail-slower 9000%",
}


def guide(name):
    text = (ROOT / "docs/guides" / name).read_text().replace("\\\n", "")
    return text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "m").replace("smollm2-135m-instruct", "m")


@pytest.mark.slow
def test_the_guides_commands_run_in_their_order(chat_model, start_server):
    names = re.findall(r"\d\. \[.*\]\(docs/guides/(.*)\)", (ROOT / "README.md").read_text())
    assert sorted(names) == sorted(page.name for page in (ROOT / "docs/guides").iterdir())
    printed = {}
    for text in map(guide, names):
        for line in re.findall(r"(?m)^    ovbench (.*)", text):
            command, *words = shlex.split(line)
            if command == "serve":
                with start_server(*tiny.command(command, *words)) as server:
                    ask(text.replace("http://127.0.0.1:8000/v1", server.url))
                continue
            quick = "--time-budget 3 --slo ttft=100ms" if "--target-users" in line else QUICK.get(command, "")
            printed[line] = tiny.cli(command, *words, *quick.split(), cwd=chat_model).stdout
    everything = " ".join(" ".join(printed.values()).split())
    for words in ("What it gains", "broken JSON", "Machines for 200 users", "OLD and NEW took turns"):
        assert words in everything
    assert Path("decision.html").exists() and Path("answers.html").exists()


def ask(text):
    reply = json.loads(subprocess.check_output(shlex.split(re.search(r"(?m)^    (curl .*)", text)[1])))
    assert reply["choices"][0]["message"]["role"] == "assistant"
    subprocess.run([sys.executable, "-c", re.search(r"(?s)```python\n(.*?)```", text)[1]], check=True)

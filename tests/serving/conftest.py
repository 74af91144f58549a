import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import httpx
import openai
import pytest

import ovbench
from tests import tiny


class Running(NamedTuple):
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, key="none"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)

    def metric(self, name):
        found = re.search(
            rf"^ovbench_{re.escape(name)} (.*)$", httpx.get(f"{self.url[:-3]}/metrics").text, re.M
        )
        return float(found[1]) if found else 0


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextlib.contextmanager
    def start(*command, env=None):
        log = tmp_path_factory.mktemp("server") / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*map(str, command), "--port", "0"],
                stdout=output,
                stderr=output,
                env=os.environ | (env or {}),
            )
        try:
            while not (found := re.search(r"at (http\S+)", log.read_text())):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"It ended with {process.wait(0.05)}: {log.read_text()}")
            yield Running(found[1], process, log)
        finally:
            process.kill()
            process.wait()

    return start


@pytest.fixture(scope="session")
def exported(once):
    """A folder with the checkpoint `m`, which has room for long answers, and its export `bot`."""

    def fill(root):
        tiny.make_checkpoint(root / "m", "llama", config={"max_position_embeddings": 4096})
        (root / "m/chat_template.jinja").write_text(
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
            "{{ '<assistant>' if add_generation_prompt }}"
        )
        (variant,) = ovbench.compress(root / "m", "fp32", out=root / "models")
        ovbench.export(variant, out=root / "bot", inference_precision="f32")

    return once("exported", fill)


@pytest.fixture(scope="session")
def server(exported, start_server):
    with start_server(
        *tiny.command("serve", exported / "bot", "--max-requests", 4, "--threads", 1)
    ) as running:
        yield running

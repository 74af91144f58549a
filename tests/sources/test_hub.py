"""Against a Hub on this machine, whose branches are folders."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import ovbench
from ovbench.artifacts.variant import Variant
from tests import tiny
from tests.sources import packers
from tests.sources.test_adapters import TOKENS, fine_tune
from tests.sources.test_quantized import ACT_ORDER, logit_error

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(handler, home):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(home),
                "XDG_CACHE_HOME": str(home),
            }
        finally:
            server.shutdown()


def hub_of(branches, downloads, is_down=lambda name: False):
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in branches}
    branch_of = {name: name for name in branches} | {commit: name for name, commit in commits.items()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = re.fullmatch(r".*/some/model/\w+/([^/]+)/?(.*)", urlsplit(self.path).path)
            branch, name = branch_of.get(path[1]), path[2]
            if status := is_down(name):
                return self.reply(status, b"", {})
            if not branch:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            if not name:
                files = [{"rfilename": f.name, "size": f.stat().st_size} for f in branches[branch].iterdir()]
                listing = {"id": "some/model", "sha": commits[branch], "siblings": files}
                return self.reply(200, json.dumps(listing).encode(), {})
            if not (branches[branch] / name).exists():
                return self.reply(
                    404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commits[branch]}
                )
            body = (branches[branch] / name).read_bytes()
            headers = {"X-Repo-Commit": commits[branch], "ETag": hashlib.sha1(body).hexdigest()}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, body[int(span[1]) : int(span[2]) + 1], headers)
            if self.command == "GET":
                downloads.append(name)
            return self.reply(200, body, headers)

        def do_HEAD(self):
            self.do_GET()

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    return Hub


def fetch(env, revision=None):
    """The error, if any. The Hub's library reads its address when it is imported."""
    code = (
        "from ovbench.models.source import resolve_source; from ovbench import InputError\n"
        f"try: resolve_source('some/model', revision={revision!r}).fetch_weights()\n"
        "except InputError as error: print(error)"
    )
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)


@pytest.mark.exhaustive
def test_an_adapter_on_the_hub_is_merged_into_its_base(tmp_path):
    expected = fine_tune(tmp_path, "rslora")
    with serving(hub_of({"main": tmp_path / "tuned"}, []), tmp_path / "cache") as env:
        tiny.cli("compress", "some/model", "--recipe", "fp32", cwd=tmp_path, env=env)
    logits = tiny.openvino_logits(tmp_path / "models/model/fp32/openvino_model.xml", TOKENS, 5)
    assert tiny.relative_error(logits, expected) < 1e-3


def test_a_branch_is_inspected_from_its_headers_and_then_kept(tmp_path):
    dense, quantized, downloads = tiny.make_checkpoint(tmp_path / "main", "gpt_neox"), tmp_path / "gptq", []
    expected = packers.convert(dense, quantized, packers.gptq, 4, 32, shuffled=True, files=ACT_ORDER)
    with serving(hub_of({"main": dense, "gptq-4bit": quantized}, downloads), tmp_path / "cache") as env:

        def cli(command, *flags, expect=0):
            return tiny.cli(command, "some/model", *flags, cwd=tmp_path, env=env, expect=expect)

        facts = json.loads(cli("inspect", "--revision", "gptq-4bit", "--format", "json").stdout)
        assert (facts["quantized_layers"], facts["headers_only"]) == (7, True)
        assert "model.safetensors" not in downloads
        assert "no such revision" in cli("inspect", "--revision", "gptq-5bit", expect=2).stderr
        assert fetch(env, "gptq-4bit") == fetch(env, "gptq-4bit") == ""
    assert downloads.count("model.safetensors") == 1
    (weights,) = tmp_path.glob("cache/hub/*/snapshots/*/model.safetensors")
    (kept,) = ovbench.compress(weights.parent, "keep", out=tmp_path / "models")
    assert logit_error(Variant.open(kept), expected) < 0.01


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "GatedRepo", "is gated"), (404, "RepoNotFound", "Check the spelling")],
)
def test_refusals_are_explained(tmp_path, status, code, message):
    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with serving(Refusing, tmp_path) as env:
        done = tiny.cli("compress", "some/model", "--recipe", "fp32", cwd=tmp_path, expect=2, env=env)
    assert message in done.stderr


def test_an_outage_is_tried_again_named_as_the_cause_and_survived_from_the_cache(tmp_path):
    checkpoint = tiny.make_checkpoint(tmp_path / "main", "gpt2", max_shard_size="200KB")
    last_shard = max(checkpoint.glob("*.safetensors")).name
    hub = hub_of({"main": checkpoint}, [], lambda name: outage(name))
    with serving(hub, tmp_path / "cache") as env:
        for status, down in ((429, ""), (503, "tokenizer.json"), (503, last_shard)):
            outage = {down: status}.get
            assert re.search(f"busy, down or cannot be reached .*{status}", fetch(env))
        (snapshot,) = tmp_path.glob("cache/hub/*/snapshots/*")
        (dead := snapshot.parents[1] / "blobs/abc.0123abcd.incomplete").touch()
        failures = iter([503, 503])
        outage = lambda name: next(failures, None) if name == last_shard else None  # noqa: E731
        assert fetch(env) == ""
        assert (snapshot / last_shard).exists() and not dead.exists()
    assert fetch(env) == ""

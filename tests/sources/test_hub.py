"""Against a Hub on this machine, whose branches are folders."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from ovbench.runtime.variant import Variant
from tests import tiny
from tests.sources import packers
from tests.sources.test_quantized import ACT_ORDER, logit_error


@contextlib.contextmanager
def serving(handler, home):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        finally:
            server.shutdown()


def hub_of(branches, downloads):
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in branches}
    branch_of = {name: name for name in branches} | {commit: name for name, commit in commits.items()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = re.fullmatch(r".*/some/model/\w+/([^/]+)/?(.*)", urlsplit(self.path).path)
            branch, name = branch_of.get(path[1]), path[2]
            if not branch:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            if not name:
                files = [{"rfilename": f.name, "size": f.stat().st_size} for f in branches[branch].iterdir()]
                listing = {"id": "some/model", "sha": commits[branch], "siblings": files}
                return self.reply(200, json.dumps(listing).encode(), {})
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


def test_a_branch_is_inspected_from_its_headers_and_then_kept(tmp_path):
    dense, quantized, downloads = tiny.make_checkpoint(tmp_path / "main", "gpt_neox"), tmp_path / "gptq", []
    expected = packers.convert(dense, quantized, packers.gptq, 4, 32, shuffled=True, files=ACT_ORDER)
    with serving(hub_of({"main": dense, "gptq-4bit": quantized}, downloads), tmp_path / "cache") as env:

        def cli(command, *flags, expect=0):
            return tiny.cli(command, "some/model", *flags, cwd=tmp_path, env=env, expect=expect)

        assert json.loads(cli("inspect", "--format", "json").stdout)["quantized_layers"] == 0
        facts = json.loads(cli("inspect", "--revision", "gptq-4bit", "--format", "json").stdout)
        assert (facts["quantized_layers"], facts["headers_only"]) == (7, True)
        assert "model.safetensors" not in downloads
        assert "no such revision" in cli("inspect", "--revision", "gptq-5bit", expect=2).stderr
        cli("compress", "--revision", "gptq-4bit", "--recipe", "keep")
    assert downloads.count("model.safetensors") == 1
    assert logit_error(Variant.open(tmp_path / "models/model/keep"), expected) < 0.01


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

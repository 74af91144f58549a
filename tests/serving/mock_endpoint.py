"""A server in OpenAI's form whose times and faults are known. Each chunk holds two tokens."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIRST_SECONDS = 0.08


@contextlib.contextmanager
def mock_endpoint(fault=lambda body, number: None, *, usage=True, models=("org/Bot",)):
    """`fault` may give a status, or `short`, `hang` or `cut`. It gets the URL and the requests that came."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, body=None, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() if body else b"")

        def event(self, data):
            self.wfile.write(f"data: {json.dumps(data)}\r\n\r\n".encode())

        def do_GET(self):
            self.reply(200, {"data": [{"id": name} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body | {"key": self.headers["Authorization"], "began": time.monotonic()})
            record, found = seen[-1], fault(body, len(seen)) if body["max_tokens"] > 1 else fault(body, 0)
            if isinstance(found, tuple):
                return self.reply(found[0], Location=found[1])
            if isinstance(found, int):
                return self.reply(found, {"error": {"message": json.dumps(record)}})
            self.reply(200)
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
            time.sleep(2 if found == "hang" else FIRST_SECONDS * (body["max_tokens"] > 1))
            tokens = 2 if found == "short" else body["max_tokens"]
            with contextlib.suppress(ConnectionError):
                for start in range(0, tokens, 2):
                    self.event({"choices": [{"delta": {"content": " ka" * min(2, tokens - start)}}]})
                if found == "cut":
                    return
                text = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
                counts = {"prompt_tokens": len(text.split()) + 3, "completion_tokens": tokens}
                record["ended"] = time.monotonic()
                self.event(
                    {
                        "choices": [{"delta": {}, "finish_reason": "length"}],
                        "usage": counts if usage else None,
                    }
                )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()

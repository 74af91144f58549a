"""Opens a page in Chromium."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
_FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"


def chromium(page, *flags):
    own = [f"--user-data-dir={page.parent}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *_FLAGS.split(), "--allow-file-access-from-files", *own, *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def seen_in(page, width, script):
    """What `script` returns. It gets the document as `page`."""
    (probe := page.with_name("probe.html")).write_text(
        f"""<iframe src="{page.name}" width="{width}" height="800"></iframe><pre></pre><script>onload = () =>
        document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify(
          ((page) => {{ {script} }})(frames[0].document)))</script>"""
    )
    return json.loads(unquote(re.search("<pre>(.*)</pre>", chromium(probe, "--dump-dom"))[1]))

import shutil
from pathlib import Path

import pytest

import ovbench
from tests import tiny


@pytest.fixture
def both(once, tmp_path, monkeypatch):
    """In a folder with a tiny Llama whose rows suit every block size, as IR and as GGUF."""

    def fill(root):
        config = {
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        tiny.make_checkpoint(root / "Wide", "llama", config=config)
        (root / "text.txt").write_text(tiny.prose(2))
        ovbench.compress(root / "Wide", "fp32", gguf="F32,Q8_0,Q4_0", out=root / "models")

    root = Path(shutil.copytree(once("both", fill), tmp_path / "both", symlinks=True))
    monkeypatch.chdir(root)
    return root

import atexit
import multiprocessing
import os
import random
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import ovbench
from ovbench.artifacts.llama.library import missing_extra
from ovbench.compression.recipe.loading import load_recipes
from ovbench.system import bandwidth
from ovbench.system.files import cache_folder
from ovbench.system.processes import QUIET_LIBRARIES
from ovbench.system.settings import as_list
from tests import chats, tiny

# Two test processes with two spinning threads each would slow each other several times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Or torch.compile first probes for a minute.
os.environ |= QUIET_LIBRARIES
if "PYTEST_XDIST_WORKER" not in os.environ:  # What an earlier run has cached would hide a fault.
    os.environ.setdefault("HF_HOME", str(cache_folder().with_name("huggingface")))
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="cache-of-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
# The tests hold OpenVINO against PyTorch in f32, also on a CPU with bf16.
os.environ.setdefault("OVBENCH_AUTO_PRECISION", "f32")
# Each of ovbench's children would spend ten seconds on importing these. Missing ones are passed over.
multiprocessing.set_forkserver_preload(
    [
        "ovbench.compression.build", "optimum.intel.openvino", "optimum.exporters.openvino.convert",
        "nncf.torch", "openvino.tools.ovc", "openvino.frontend.pytorch.ts_decoder",
        "lm_eval.models.huggingface",
    ]
)  # fmt: skip

bandwidth._BYTES_A_THREAD = 4 << 20  # Each round measures it, and no test needs the true figure.

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# Random weights have no structure to protect, so these tests allow their layers more error.
SMALL_BUDGET = {"calibration.samples": 8, "calibration.length": 64, "quantize.max_activation_error": 0.05}


@dataclass
class Workspace:
    """A tiny Llama with three variants. Tests that change anything work on a copy."""

    root: Path

    @property
    def checkpoint(self):
        return self.root / "Tiny"

    @property
    def model(self):
        return self.root / "models" / "tiny"

    @property
    def calibration(self):
        return self.root / "calibration.txt"

    @property
    def scoring(self):
        return self.root / "scoring.txt"

    def compress(self, recipe, source=None, overrides=None, **options):
        options = {"out": self.root / "models", "calibration": self.calibration} | options
        overrides = overrides or {}
        named = load_recipes(
            [str(part) for part in as_list(recipe)],
            {k: str(v) for k, v in overrides.items() if "model." not in k},
        )
        has_int8_inputs = any(hasattr(one.recipe.scheme, "max_activation_error") for one in named)
        budget = {
            key: value for key, value in SMALL_BUDGET.items() if has_int8_inputs or "calibration" in key
        }
        return ovbench.compress(source or self.checkpoint, recipe, set=budget | overrides, **options)


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.get_closest_marker("exhaustive")):
        item.add_marker(pytest.mark.slow)
    for item in (item for item in items if item.get_closest_marker("llama")):
        item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.skipif(bool(missing_extra()), reason="needs `make install-llama`"))


@pytest.fixture(autouse=True)
def seeded_order():
    """Cases take their turns in shuffled order."""
    random.seed(0)


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Makes a folder for all test processes: `once(name, fill)`."""
    base = tmp_path_factory.getbasetemp()

    def make(name, fill):
        folder = (base if worker_id == "master" else base.parent) / name
        with FileLock(f"{folder}.lock"):
            if not Path(f"{folder}.done").exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                Path(f"{folder}.done").touch()
        return folder

    return make


@pytest.fixture(scope="session")
def built(once):
    def fill(root):
        workspace = Workspace(root)
        tiny.make_checkpoint(workspace.checkpoint, "llama")
        workspace.calibration.write_text(tiny.prose(1))
        workspace.scoring.write_text(tiny.prose(2))
        workspace.compress("fp32,w8a8,w8a8-sparse70")

    return Workspace(once("built", fill))


@pytest.fixture
def toy(once, tmp_path, monkeypatch):
    """In a folder with a card, a recipe of the user's, and a sweep that has built and timed it."""

    def fill(root):
        (root / "models/toy").mkdir(parents=True)
        (root / "models/toy/model.yaml").write_text(
            "config: {model_type: llama, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 1,\n"
            "  num_attention_heads: 4, vocab_size: 256, max_position_embeddings: 8192}\n"
        )
        (root / "mine.yaml").write_text("quantize: {scheme: int8}\n")
        (root / "sweep.yaml").write_text(
            "models: toy\nworkloads: step\ninput_lengths: 8\nrounds: 1\nseconds: 0\nrecipes: [mine.yaml]\n"
        )
        tiny.cli("sweep", "sweep.yaml", cwd=root)
        tiny.cli("compress", "toy", "--recipe", "fp32,w8a8", cwd=root)

    root = Path(shutil.copytree(once("toy", fill), tmp_path / "toy", symlinks=True))
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def chat_model(once, tmp_path, monkeypatch):
    """In a folder with the checkpoint `m`, its fp32 and int8, chats.jsonl and text.txt."""

    def fill(root):
        chats.make_chat_model(root / "m")
        chats.save(root / "chats.jsonl", [{"messages": messages} for messages in chats.some_chats(40)])
        (root / "text.txt").write_text(tiny.prose(2, 400))
        ovbench.compress(root / "m", "fp32,int8", out=root / "models")

    root = Path(shutil.copytree(once("chat-model", fill), tmp_path / "here", symlinks=True))
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def copy(built, tmp_path):
    return Workspace(Path(shutil.copytree(built.root, tmp_path / "work", symlinks=True)))

import multiprocessing
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import ovbench
from ovbench.system.processes import QUIET_LIBRARIES
from tests import tiny

# Two test processes with two spinning threads each would slow each other several times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ |= QUIET_LIBRARIES
# Each of ovbench's children would spend ten seconds on importing these. Missing ones are passed over.
multiprocessing.set_forkserver_preload(
    ["ovbench.compression.build", "optimum.intel.openvino", "optimum.exporters.openvino.convert", "nncf"]
)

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
        return ovbench.compress(
            source or self.checkpoint, recipe, set=SMALL_BUDGET | (overrides or {}), **options
        )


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
def copy(built, tmp_path):
    return Workspace(Path(shutil.copytree(built.root, tmp_path / "work", symlinks=True)))

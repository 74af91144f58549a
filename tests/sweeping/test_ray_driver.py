"""Against a stand-in for Ray, as the real thing would take several machines or a full memory."""

import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import ovbench
from ovbench import InputError
from ovbench.runtime.variant import Variant
from ovbench.sweeping import ray_executor
from ovbench.sweeping.ray_cluster import connect
from ovbench.sweeping.steps import Measure
from tests import tiny
from tests.bench import playback


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict("os.environ"):
        yield


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("Version mismatch: The cluster was started with: Python: 3.11.7"), "to the patch"),
        (
            ValueError("Ray Client requires pip package `ray[client]`."),
            r"needs `pip install 'ray\[client\]'`",
        ),
        (RuntimeError("No node info found matching attributes"), "must start on one of its nodes"),
    ],
)
def test_each_failure_to_join_has_its_own_remedy(monkeypatch, error, remedy):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=mock.Mock(side_effect=error)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(InputError, match=remedy):
            connect(address, {})


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Cannot reach Ray at .*refused"):
            connect(f"127.0.0.1:{deaf.getsockname()[1]}", {})


def use_stand_in(monkeypatch, is_too_large=lambda entry: False):
    """One node, whose tasks run in this process."""
    from ray import exceptions

    def get(arguments):
        step = arguments.values[0]
        if isinstance(step, Measure) and any(map(is_too_large, step.group)):
            raise exceptions.OutOfMemoryError("Task was killed due to the node running low on memory.")
        return ray_executor._perform(*arguments.values)

    ray = mock.Mock(
        exceptions=exceptions, get=get, put=lambda own: own, wait=lambda tasks, timeout: (tasks, [])
    )
    ray.nodes.return_value = [{"NodeID": "a" * 56, "Alive": True, "Resources": {"CPU": 2}}]
    ray.remote()().options().remote = lambda *values: mock.Mock(values=values)
    monkeypatch.setattr(ray_executor, "connect", lambda *_: ray)


def test_a_worker_builds_from_the_files_that_it_is_sent(copy, monkeypatch):
    use_stand_in(monkeypatch)
    monkeypatch.chdir(copy.root)
    monkeypatch.setenv("OVBENCH_WORKER_FOLDER", str(copy.root / "node"))
    (copy.root / "mine.yaml").write_text("quantize: {scheme: int8}")
    (copy.root / "s.yaml").write_text("models: Tiny\nrecipes: mine.yaml\nengines: playback\ninput_lengths: 8")
    with playback.registered():
        assert {row["status"] for row in ovbench.sweep("s.yaml", executor="ray", address="node")} == {"ok"}
    assert "/node/inputs/" in Variant.open(copy.root / "node/models/tiny/mine").manifest.source.reference
    assert not (copy.model / "mine").exists()


def test_a_variant_that_fills_the_memory_fails_alone(toy, monkeypatch):
    use_stand_in(monkeypatch, lambda entry: entry.variants.name == "fp32")
    tiny.edit("sweep.yaml", "[mine.yaml]", "[fp32, mine.yaml, w8a8]\nengines: playback\nbaseline: mine")
    with playback.registered():
        rows = ovbench.sweep("sweep.yaml", executor="ray")
    assert [(row["cause"], row["paired"]) for row in rows] == [
        ("out of memory", None),
        (None, True),
        (None, True),
    ]

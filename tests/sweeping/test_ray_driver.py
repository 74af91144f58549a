"""Against a stand-in for Ray, as the real thing would take several machines or a full memory."""

import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import ovbench
from ovbench import InputError
from ovbench.artifacts.variant import Variant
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


def use_stand_in(monkeypatch, is_too_large=lambda entry: False, nodes=None):
    """Its tasks run in this process. `nodes` says of each whether it is `sound`, `broken` or `taken`."""
    from ray import exceptions

    def get(arguments):
        if nodes[arguments.node] == "broken":
            raise exceptions.RayTaskError("task", "Traceback", ImportError("No module named 'nncf'"))
        step = arguments.values[0]
        if isinstance(step, Measure) and any(map(is_too_large, step.group)):
            raise exceptions.OutOfMemoryError("Task was killed due to the node running low on memory.")
        return ray_executor._perform(*arguments.values)

    def options(scheduling_strategy, **_):
        node = scheduling_strategy.node_id
        sent.append(node[0])
        return SimpleNamespace(remote=lambda *values: mock.Mock(values=values, node=node))

    def wait(tasks, timeout):
        return [task for task in tasks if nodes[task.node] != "taken"], []

    sent, nodes = [], {letter * 56: state for letter, state in (nodes or {"a": "sound"}).items()}
    ray = mock.Mock(exceptions=exceptions, get=get, put=lambda value: value, wait=wait)
    ray.nodes.return_value = [{"NodeID": node, "Alive": True, "Resources": {"CPU": 2}} for node in nodes]
    ray.remote()().options = options
    monkeypatch.setattr("ray.experimental.internal_kv._internal_kv_exists", lambda _: False)
    monkeypatch.setattr(ray_executor, "_SECONDS_FOR_A_NODE", 0.5)
    monkeypatch.setattr(ray_executor, "_SECONDS_TO_START", 0, raising=False)
    monkeypatch.setattr(ray_executor, "connect", lambda *_: ray)
    return sent


@pytest.mark.parametrize(("state", "said"), [("broken", "goes to another"), ("taken", "Waiting up to")])
def test_a_node_that_cannot_run_a_model_is_passed_over(toy, monkeypatch, capfd, state, said):
    tiny.edit("sweep.yaml", "[mine.yaml]", "[fp32]\nengines: playback")
    sent = use_stand_in(monkeypatch, nodes={"a": state, "b": "sound"})
    with playback.registered():
        assert {row["status"] for row in ovbench.sweep("sweep.yaml", executor="ray")} == {"ok"}
    assert sent.count("a") == 1 and said in capfd.readouterr().err


def test_without_another_node_the_cause_is_named(toy, monkeypatch):
    tiny.edit("sweep.yaml", "[mine.yaml]", "[fp32]\nengines: playback")
    with playback.registered():
        use_stand_in(monkeypatch, nodes={"a": "taken"})
        with pytest.raises(ovbench.OvbenchError, match="Another job holds the CPUs"):
            ovbench.sweep("sweep.yaml", executor="ray")
        use_stand_in(monkeypatch, nodes={"a": "broken"})
        (row,) = ovbench.sweep("sweep.yaml", executor="ray")
    assert (row["cause"], "No node could run it" in row["reason"]) == ("missing package", True)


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

import os
import signal

import pytest

from ovbench import OvbenchError
from ovbench.system import machine
from ovbench.system.child import call_in_child


def test_container_limits_are_honoured(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    assert (machine.available_memory(), machine.usable_cpus()) == (700_000, 1)


def test_children_report_crashes_and_send_no_telemetry():
    assert call_in_child(os.getenv, "OPENVINO_TELEMETRY_OPTOUT") == "1"
    with pytest.raises(OvbenchError, match="lack of memory"):
        call_in_child(signal.raise_signal, signal.SIGKILL)

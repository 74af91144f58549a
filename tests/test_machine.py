import os
import signal

import pytest

from ovbench import OvbenchError
from ovbench.system import files, machine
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


def test_a_large_files_digest_outlasts_the_command_but_not_a_write(tmp_path, monkeypatch):
    def digest(path):
        reads.append(path)
        return path.read_text()

    monkeypatch.setattr(files, "_LARGE_FILE_BYTES", 2)
    reads, file = [], tmp_path / "weights"
    file.write_text("old")
    assert [files.remembered(digest)(file) for _ in range(2)] == ["old", "old"] and len(reads) == 1
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text("new")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.remembered(digest)(file) == "new"

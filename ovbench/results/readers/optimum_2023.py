"""optimum-benchmark's results of 2023: CSV, with its config in its columns or in YAML beside it."""

from pathlib import Path
from typing import Any

import yaml

from ovbench.results.fields import Keys
from ovbench.results.readers.common import Reader, as_number, blank_row
from ovbench.results.readers.optimum import TOOL, flatten, rows_of
from ovbench.system.errors import InputError
from ovbench.system.files import read_text
from ovbench.system.tables import read_csv

_FORWARD = "forward.latency(s)"
_CONFIGS = ("hydra_config.yaml", ".hydra/config.yaml")
_MOVED = {"model": "backend.model", "device": "backend.device", "environment.gpus": "environment.gpu"}
_MEMORY = {"max_memory_allocated": "max_allocated", "max_memory_reserved": "max_reserved"}


def _read_text(path: Path, text: str) -> list[Keys] | None:
    if _FORWARD not in text[:100_000]:
        return None
    table, beside, rows = read_csv(path, _FORWARD.__eq__), _config_beside(path), []
    for line, cells in table.rows:
        given, place = beside | dict(zip(table.header, cells, strict=False)), f"{path}, line {line}"
        if not given.keys() & {"model", "backend.model"}:
            raise InputError(f"{path} does not say what it measured. Put its {_CONFIGS[0]} beside it.")
        # Hydra leaves references to other keys unresolved.
        config = {
            f"config.{_MOVED.get(key, key)}": value for key, value in given.items() if "${" not in str(value)
        }
        values = config | _report(
            given, place, table.delimiter != ",", config.get("config.backend.device") == "cpu"
        )
        rows += rows_of(values, blank_row(path, TOOL), place, False)
    return rows


def _report(given: dict[str, Any], place: str, decimal_comma: bool, on_cpu: bool) -> dict[str, Any]:
    """The time of `generate` includes the prefill."""
    forward, generate, decode = (
        as_number(given.get(f"{name}.latency(s)"), place, decimal_comma=decimal_comma)
        for name in ("forward", "generate", "decode")
    )
    decode = decode or (max(0, generate - forward) if generate and forward else None)
    memory = _MEMORY | ({"peak_memory": "max_ram"} if on_cpu else {})
    return {"report.prefill.latency.mean": forward, "report.decode.latency.mean": decode} | {
        f"report.{phase}.memory.{new}": given.get(f"{name}.{old}(mb)")
        for name, phase in (("forward", "prefill"), ("generate", "decode"))
        for old, new in memory.items()
    }


def _config_beside(path: Path) -> dict[str, Any]:
    for file in (path.parent / name for name in _CONFIGS if (path.parent / name).exists()):
        try:
            return dict(flatten(yaml.safe_load(read_text(file)), ""))
        except yaml.YAMLError:
            raise InputError(f"{file} is not valid YAML. Restore the file.") from None
    return {}


READER = Reader(TOOL, lambda path, content: None, _read_text)

"""Reads the XML of an IR without OpenVINO: its inputs, its state and where its weights lie."""

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from ovbench.system.errors import InputError

_CACHE_NAME = re.compile(r"past_key_values\.\d+\.(key|value)|cache_params\.past\.[a-z]+\.\d+")


_PAGED_BYTES = {"f32": 4, "u8": 1.25, "u4": 1.5}  # GenAI gives 4-bit values a byte each, and more scales.


@dataclass(frozen=True)
class Port:
    name: str
    element_type: str
    shape: tuple[int | None, ...]  # None is a dynamic dimension.

    @property
    def is_cache(self) -> bool:
        return self.name.startswith(("past_key_values", "cache_params"))

    @property
    def is_recurrent(self) -> bool:
        """A state of a convolution, linear attention or a state-space layer. It has no length."""
        return self.shape.count(None) == 1 and self.name.startswith("cache_params")


@dataclass(frozen=True)
class Stored:
    """A constant in the .bin file."""

    element_type: str
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True)
class IR:
    xml: Path
    inputs: tuple[Port, ...]
    states: tuple[Port, ...]
    constants: dict[str, Stored]

    @property
    def bin(self) -> Path:
        return self.xml.with_suffix(".bin")

    @property
    def has_bf16_cache_inputs(self) -> bool:
        return any(port.is_cache and port.element_type == "bf16" for port in self.inputs)

    @property
    def stateful(self) -> bool:
        return bool(self.states)

    @property
    def cache(self) -> tuple[Port, ...]:
        return self.states or tuple(port for port in self.inputs if port.is_cache)

    @property
    def cached_values(self) -> int:
        """For each token."""
        return sum(math.prod(size or 1 for size in port.shape) for port in self.cache) - self.recurrent_values

    @property
    def recurrent_values(self) -> int:
        """For each sequence, whatever its length."""
        return sum(math.prod(size or 1 for size in port.shape) for port in self.cache if port.is_recurrent)


def paged_token_bytes(cached_values: int, kv_dtype: str | None) -> float:
    return cached_values * _PAGED_BYTES.get(str(kv_dtype), 2)


def read_ir(xml: Path) -> IR:
    remedy = "Copy it again, or rebuild it with `ovbench compress --force`."
    try:
        status = xml.stat()
        ir = _parse(xml, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))
    except (ElementTree.ParseError, KeyError, ValueError, IndexError) as error:
        raise InputError(f"{xml} is truncated or damaged ({error}). {remedy}") from None
    if not ir.bin.is_file():
        raise InputError(f"{ir.bin} is missing. {remedy}")
    needed = max((stored.offset + stored.size for stored in ir.constants.values()), default=0)
    size = ir.bin.stat().st_size
    if size < needed:
        raise InputError(f"{ir.bin} is truncated: it has {size:,} of {needed:,} bytes. {remedy}")
    return ir


def cache_input_name(variable_id: str) -> str:
    """optimum-intel names a state after the input and the output that it replaced."""
    match = _CACHE_NAME.match(variable_id)
    return match.group() if match else variable_id


def stored_at(data: dict[str, str]) -> Stored:
    shape = tuple(int(size) for size in data["shape"].split(",") if size.strip())
    return Stored(data["element_type"], shape, int(data["offset"]), int(data["size"]))


@functools.lru_cache(maxsize=32)
def _parse(xml: Path, _version: tuple[int, ...]) -> IR:
    """It takes a third of a second, and a command opens a graph many times."""
    inputs, states, constants = [], [], {}
    for layer in ElementTree.parse(xml).iterfind("layers/layer"):
        kind = layer.attrib["type"]
        if kind not in ("Const", "Parameter", "ReadValue"):
            continue
        data = layer.findall("data")[0].attrib
        if kind == "Const":
            constants[layer.attrib["name"]] = stored_at(data)
            continue
        port = layer.findall("output/port")[0]
        shape = tuple(
            int(dim.text) if dim.text and dim.text.isdigit() else None for dim in port.iterfind("dim")
        )
        if kind == "Parameter":
            names = port.get("names", "").split(",")
            name = layer.attrib["name"] if layer.attrib["name"] in names else names[0] or layer.attrib["name"]
            inputs.append(Port(name, data["element_type"], shape))
        else:
            states.append(
                Port(cache_input_name(data["variable_id"]), data.get("variable_type", "f32"), shape)
            )
    return IR(xml, tuple(inputs), tuple(states), constants)

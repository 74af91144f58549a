"""Writes the .bash script that repeats a case. Users' text reaches it only quoted, or in a comment."""

import functools
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from ovbench.artifacts.manifest import MANIFEST_FILE
from ovbench.artifacts.variant import MODEL_XML
from ovbench.engines.commands import Argument, Joined, Program, Script, as_text
from ovbench.results.store import Record
from ovbench.system.console import printable
from ovbench.system.files import hash_files, relative_path, write_atomically

_WIDTH = 100
_FIGURES = {
    **{phase: (phase, "ms") for phase in ("step", "prefill", "decode")},
    "tokens_per_s": ("throughput", "tokens/s"),
    "ttft_ms": ("first token", "ms"),
    "tpot_ms": ("later token", "ms"),
}


def write_script(record: Record, repeated: Script, stored: Mapping[str, Any], part: str = "") -> Path:
    """`stored` has the figures to show beside its own. `part` ends its name, where a case has several."""
    result, cwd = record.result, record.inputs_folder
    script = record.path.with_name(f"{record.path.stem}{part}.bash")
    libraries = ("ovbench",) if repeated.gguf else ("ovbench", "openvino", "torch")
    text = _template().render(
        script=repeated,
        case=result.case,
        machine=result.machine.label,
        versions=", ".join(
            f"{name} {version}" for name, version in result.machine.versions.items() if name in libraries
        ),
        folder=relative_path(cwd, script.parent),
        pinning=result.pinning.command if result.pinning else [],
        weights=list(_weights(repeated, cwd)),
        manifest=MANIFEST_FILE,
        places=lambda program: shlex.join(_places(program, cwd)),
        words=lambda flag: " ".join(_quoted(argument, cwd) for argument in flag),
        described=lambda key: shlex.join([*_FIGURES[key], f"{stored[key]:.6g}" if stored.get(key) else ""]),
    )
    write_atomically(script, text, executable=True)
    result.script = script.name
    return script


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"quote": shlex.quote, "comment": _comment}
    return templates.get_template("script.bash.jinja")


def _weights(script: Script, cwd: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Each one's place, its fingerprint, and the files that are hashed where no manifest holds that."""
    for variant in script.variants:
        place = relative_path(variant.folder, cwd)
        files = [] if variant.manifest else [f"{place}/{name}" for name in (MODEL_XML, variant.ir.bin.name)]
        yield place, variant.fingerprint, files
    if script.gguf:
        files = [as_text(part, cwd) for part in script.gguf.parts]
        yield files[0], hash_files(*script.gguf.parts), files


def _places(program: Program, cwd: Path) -> list[str]:
    """The program's own link stays unresolved, as a virtual environment's python is found through it."""
    return [as_text(program.path, cwd), str(program.path), program.name] if program.path else [program.name]


def _quoted(argument: Argument, cwd: Path) -> str:
    if isinstance(argument, Joined):
        return f'"$(commas "${{{argument.variable}[@]}}")"'
    return shlex.quote(as_text(argument, cwd))


def _comment(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")

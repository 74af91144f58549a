"""Writes the .bash script that repeats a case. Users' text reaches it only quoted, or in a comment."""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

from ovbench.engines.commands import Argument, Command, Joined, Program, Script, as_text
from ovbench.results.store import Record
from ovbench.runtime.manifest import MANIFEST_FILE
from ovbench.runtime.variant import FINGERPRINTED_BYTES, MODEL_XML, Variant
from ovbench.system.console import printable
from ovbench.system.files import relative_path, write_atomically

_WIDTH = 100


def write_script(record: Record, repeated: Script) -> None:
    result, script, cwd = record.result, record.path.with_suffix(".bash"), record.inputs_folder
    commands, pinning = repeated.commands, result.pinning.command if result.pinning else []
    versions = ", ".join(
        f"{name} {version}"
        for name, version in result.machine.versions.items()
        if name in ("ovbench", "openvino", "torch")
    )
    body = [
        "set -euo pipefail",
        'cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")"/' + shlex.quote(relative_path(cwd, script.parent)),
        "export OPENVINO_TELEMETRY_OPTOUT=1",
        "",
        'fail() { echo "error: $*" >&2; exit 1; }',
        *(['commas() { local IFS=,; echo "$*"; }'] if any(map(_lists, commands)) else []),
        "",
        *_find_program(repeated.program, cwd),
        *(line for variant in repeated.variants for line in _check_fingerprint(variant, cwd)),
        *(line for command in commands for line in _render(command, cwd, pinning)),
    ]
    header = [
        "#!/usr/bin/env bash",
        *_comment(
            f"{result.case.model} / {result.case.variant}: one round of the {result.case.workload} workload."
        ),
        *_comment(f"Measured on {result.machine.label}, with {versions}."),
        "# shellcheck disable=SC2016,SC1003  # Quoted names are literal, whatever they contain.",
    ]
    write_atomically(script, "\n".join([*header, *body]).rstrip() + "\n", executable=True)
    result.script = script.name


def _find_program(program: Program, cwd: Path) -> list[str]:
    # The program's own link stays unresolved: a virtual environment's python is found through it.
    moved_along = f"{relative_path(program.path.parent, cwd)}/{program.path.name}"
    candidates = " ".join(shlex.quote(candidate) for candidate in (moved_along, str(program.path)))
    return [
        *_comment(
            f"Runs ${program.variable} if that is set, "
            f"else the {program.name} that ovbench used, else the one on PATH."
        ),
        f'program="${{{program.variable}:-}}"',
        f"for candidate in {candidates} {program.name}; do",
        '  if [[ -z $program ]] && "$candidate" --help >/dev/null 2>&1; then program=$candidate; fi',
        "done",
        f"[[ -n $program ]] || fail {shlex.quote(f'{program.name} was not found. {program.remedy}')}",
        "",
    ]


def _check_fingerprint(variant: Variant, cwd: Path) -> list[str]:
    if variant.manifest:
        check = [f'grep -qs "$fingerprint" "$model/{MANIFEST_FILE}" ||']
    else:
        weights = f'"$model/{variant.ir.bin.name}"'
        check = [
            "contents() {",
            f'  cat "$model/{MODEL_XML}"',
            *(f"  {end} -c {FINGERPRINTED_BYTES} {weights}" for end in ("head", "tail")),
            "}",
            "sha256() { if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi; }",
            '[[ $(contents | sha256) == "$fingerprint"* ]] ||',
        ]
    return [
        f"model={shlex.quote(relative_path(variant.folder, cwd))}",
        f"fingerprint={variant.fingerprint}",
        '[[ -d $model ]] || fail "$model is missing. Move the models and the results together."',
        *check,
        '  fail "$model has changed since it was measured: its fingerprint differs. Measure it again."',
        "",
    ]


def _lists(command: Command) -> list[Joined]:
    return [argument for flag in command.flags for argument in flag if isinstance(argument, Joined)]


def _render(command: Command, cwd: Path, pinning: Sequence[str]) -> list[str]:
    lines = _comment(command.comment)
    for argument in _lists(command):
        lines += [f"{argument.variable}=(", *(f"  {shlex.quote(entry)}" for entry in argument.entries), ")"]
    flags = (" ".join(_quoted(argument, cwd) for argument in flag) for flag in command.flags)
    return [*lines, " \\\n  ".join([" ".join([*pinning, '"$program"']), *flags]), ""]


def _quoted(argument: Argument, cwd: Path) -> str:
    if isinstance(argument, Joined):
        return f'"$(commas "${{{argument.variable}[@]}}")"'
    return shlex.quote(as_text(argument, cwd))


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")

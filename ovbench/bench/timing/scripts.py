"""Writes the .bash script that repeats a case. Users' text reaches it only quoted, or in a comment."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovbench.artifacts.llama.gguf_file import GgufFile
from ovbench.artifacts.manifest import MANIFEST_FILE
from ovbench.artifacts.variant import MODEL_XML, Variant
from ovbench.engines.commands import Argument, Command, Joined, Program, Script, as_text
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
_SUMMING_UP = r"""
# A terminal gets only the summary, unless VERBOSE=1 is set or the program fails.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
keep() { if [[ -t 1 && -z ${VERBOSE:-} ]]; then cat >"$log"; else tee "$log"; fi; }
stop() { [[ ! -t 1 || -n ${VERBOSE:-} ]] || cat "$log"; exit 1; }
summary=""
add() {
  summary+=$(sort -g | awk -v name="$1" -v unit="$2" -v stored="$3" '{ all[NR] = $1 } END {
    now = (all[int((NR + 1) / 2)] + all[int(NR / 2) + 1]) / 2
    printf "%-12s %s", name, NR ? sprintf("%9.2f %s", now, unit) : "not found in the output"
    if (NR && stored) printf ", stored %.2f (%+.0f%%)", stored, 100 * (now / stored - 1)
  }')$'\n'
}
"""


def write_script(record: Record, repeated: Script, stored: Mapping[str, Any], part: str = "") -> Path:
    """`stored` has the figures to show beside its own. `part` ends its name, where a case has several."""
    result, cwd = record.result, record.inputs_folder
    script = record.path.with_name(f"{record.path.stem}{part}.bash")
    commands, pinning = repeated.commands, result.pinning.command if result.pinning else []
    versions = ", ".join(
        f"{name} {version}"
        for name, version in result.machine.versions.items()
        if name in (("ovbench",) if repeated.gguf else ("ovbench", "openvino", "torch"))
    )
    body = [
        "set -euo pipefail",
        'cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")"/' + shlex.quote(relative_path(cwd, script.parent)),
        "export OPENVINO_TELEMETRY_OPTOUT=1 LC_NUMERIC=C",
        "",
        'fail() { echo "error: $*" >&2; exit 1; }',
        *(['commas() { local IFS=,; echo "$*"; }'] if any(map(_lists, commands)) else []),
        _SUMMING_UP,
        *(line for variant in repeated.variants for line in _check_fingerprint(variant, cwd)),
        *(_check_gguf(repeated.gguf, cwd) if repeated.gguf else ()),
        *_run(repeated, cwd, pinning, stored),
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
    return script


def _run(script: Script, cwd: Path, pinning: Sequence[str], stored: Mapping[str, Any]) -> list[str]:
    missing = f"{script.program.name} was not found. {script.program.remedy}"
    if script.otherwise:
        notice = shlex.quote(f"{missing} This runs ovbench's own loop, which made the row.")
        instead = [f"echo {notice} >&2", *filter(None, _run(script.otherwise, cwd, pinning, stored)), "exit"]
        check = ["if [[ -z $program ]]; then", *(f"  {line}" for line in instead), "fi"]
    else:
        check = [f"[[ -n $program ]] || fail {shlex.quote(missing)}"]
    commands = (line for command in script.commands for line in _render(command, cwd, pinning, stored))
    place = " >&2" * script.commands[-1].prints_json
    ending = f"""printf '\\nMedians of this run, which drift with the machine:\\n%s' "$summary"{place}"""
    return [*_find_program(script.program, cwd), *check, "", *commands, ending]


def _find_program(program: Program, cwd: Path) -> list[str]:
    used = program.path
    # The program's own link stays unresolved: a virtual environment's python is found through it.
    places = [f"{relative_path(used.parent, cwd)}/{used.name}", str(used)] if used else []
    return [
        *_comment(
            f"Runs ${program.variable} if that is set, "
            + (f"else the {program.name} that ovbench used, " if used else "")
            + "else the one on PATH."
        ),
        f'program="${{{program.variable}:-}}"',
        f"candidates=({shlex.join([*places, program.name])})",
        'for candidate in "${candidates[@]}"; do',
        '  if [[ -z $program ]] && "$candidate" --help >/dev/null 2>&1; then program=$candidate; fi',
        "done",
    ]


def _check_fingerprint(variant: Variant, cwd: Path) -> list[str]:
    if variant.manifest:
        check = [f'grep -qs "$fingerprint" "$model/{MANIFEST_FILE}" ||']
    else:
        check = _compare_hash([f'"$model/{name}"' for name in (MODEL_XML, variant.ir.bin.name)])
    return _check_weights(relative_path(variant.folder, cwd), variant.fingerprint, check)


def _check_gguf(file: GgufFile, cwd: Path) -> list[str]:
    paths = [as_text(part, cwd) for part in file.parts]
    return _check_weights(paths[0], hash_files(*file.parts), _compare_hash(list(map(shlex.quote, paths))))


def _compare_hash(quoted: Sequence[str]) -> list[str]:
    return [
        "sha256() { if type sha256sum &>/dev/null; then sha256sum; else shasum -a 256; fi | cut -c-64; }",
        "hashes() {",
        *(f"  sha256 <{path}" for path in quoted),
        "}",
        '[[ $(hashes | sha256) == "$fingerprint" ]] ||',
    ]


def _check_weights(place: str, fingerprint: str, check: Sequence[str]) -> list[str]:
    return [
        f"model={shlex.quote(place)}",
        f"fingerprint={fingerprint}",
        '[[ -e $model ]] || fail "$model is missing. Move the models and the results together."',
        *check,
        '  fail "$model has changed since it was measured: its fingerprint differs. Measure it again."',
        "",
    ]


def _lists(command: Command) -> list[Joined]:
    return [argument for flag in command.flags for argument in flag if isinstance(argument, Joined)]


def _render(command: Command, cwd: Path, pinning: Sequence[str], stored: Mapping[str, Any]) -> list[str]:
    lines = _comment(command.comment)
    for argument in _lists(command):
        lines += [f"{argument.variable}=(", *(f"  {shlex.quote(entry)}" for entry in argument.entries), ")"]
    flags = (" ".join(_quoted(argument, cwd) for argument in flag) for flag in command.flags)
    lines.append(" \\\n  ".join([" ".join([*pinning, '"$program"']), *flags, "| keep || stop"]))
    for figure in command.figures:
        known = shlex.join(
            [*_FIGURES[figure.key], f"{stored[figure.key]:.6g}" if stored.get(figure.key) else ""]
        )
        lines.append(f'add {known} < <({{ {figure.filter}; }} <"$log")')
    return [*lines, ""]


def _quoted(argument: Argument, cwd: Path) -> str:
    if isinstance(argument, Joined):
        return f'"$(commas "${{{argument.variable}[@]}}")"'
    return shlex.quote(as_text(argument, cwd))


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")

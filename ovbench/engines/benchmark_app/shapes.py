"""The pass of `step`, and its -data_shape string."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovbench.artifacts.inputs import Pass, Shape, input_shape, require_fit
from ovbench.artifacts.ir import IR, Port
from ovbench.system.errors import InputError, suggest

_ENTRY = re.compile(r"\s*([^\[\],\s]+)\s*\[([^\[\]]*)\]\s*(?:,|$)")


@dataclass(frozen=True)
class ShapeGroup:
    """The shapes of all inputs for one pass."""

    forward: Pass
    shapes: Mapping[str, Shape]


def step_group(ir: IR, batch: int, context: int, template: str | None = None) -> ShapeGroup:
    """One token after `context - 1` cached ones. A template may set any shape, so long as they agree."""
    if ir.stateful:
        raise InputError(
            "`step` passes the KV cache as inputs, and this export keeps it inside the model. "
            "Use --workload generate, or export with --disable-stateful."
        )
    forward = Pass(batch, 1, context - 1)
    given = expand_template(template, ir.inputs, forward) if template else {}
    batch, tokens = given.get("input_ids", (batch, 1))
    context = given.get("attention_mask", (batch, context))[1]
    if min(batch, tokens) < 1 or tokens > context:
        raise InputError(
            "--data-shape: input_ids needs at least one token, and attention_mask at least as many."
        )
    forward = Pass(batch, tokens, context - tokens)
    for port in ir.inputs:
        derivable = not port.is_cache or port.is_recurrent or port.shape.count(None) == 2
        if (
            port.name in given
            and derivable
            and sorted(given[port.name]) != sorted(input_shape(port, forward))
        ):
            raise InputError(
                f"--data-shape gives {port.name}{list(given[port.name])}, but batch {batch} and "
                f"context {context} "
                f"need {list(input_shape(port, forward))}. Use {{batch}}, {{context}} and {{past}}, or "
                "set --context."
            )
    return ShapeGroup(
        forward, {port.name: given.get(port.name) or input_shape(port, forward) for port in ir.inputs}
    )


def data_shape_entries(group: ShapeGroup) -> list[str]:
    return [f"{name}[{','.join(map(str, shape))}]" for name, shape in group.shapes.items()]


def expand_template(template: str, ports: Sequence[Port], forward: Pass) -> dict[str, Shape]:
    """`past_key_values.*.key[{batch},32,{past},128]` for each input that matches. A later entry wins."""
    shapes: dict[str, Shape] = {}
    for pattern, shape in parse_template(template, forward):
        matching = [port for port in ports if fnmatch.fnmatchcase(port.name, pattern)]
        if not matching:  # benchmark_app itself would ignore it.
            raise InputError(
                f"--data-shape: no input matches '{pattern}'. "
                f"{suggest(pattern, (port.name for port in ports))}"
            )
        shapes |= {port.name: require_fit(port, shape) for port in matching}
    return shapes


def parse_template(template: str, forward: Pass) -> list[tuple[str, Shape]]:
    names = {
        "{batch}": forward.batch,
        "{tokens}": forward.tokens,
        "{past}": forward.past,
        "{context}": forward.past + forward.tokens,
    }
    entries, position = [], 0
    while position < len(template.rstrip()):
        entry = _ENTRY.match(template, position)
        if not entry:
            raise InputError(
                f"--data-shape cannot be read from '{template[position : position + 40]}'. "
                "Write entries such as past_key_values.*.key[{batch},32,{past},128], with commas "
                "between them."
            )
        sizes = [size.strip() for size in entry[2].split(",")]
        for size in sizes:
            if size not in names and not re.fullmatch(r"[0-9]{1,9}", size):
                raise InputError(
                    f"--data-shape: '{size}' is no whole number or placeholder. {suggest(size, names)}"
                )
        entries.append((entry[1], tuple(names[size] if size in names else int(size) for size in sizes)))
        position = entry.end()
    return entries

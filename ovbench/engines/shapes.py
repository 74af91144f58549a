"""The passes of each workload, and their -data_shape strings."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovbench.errors import InputError, suggest
from ovbench.runtime.inputs import Pass, Shape, input_shape, require_fit
from ovbench.runtime.ir import IR, Port

BEAM_INDEX = Port("beam_idx", "i32", (None,))
# Each token takes a place on benchmark_app's command line, and files. A longer generation is sampled.
_MOST_STEPS = 1024
_SPANS, _SPAN = 16, 32
_ENTRY = re.compile(r"\s*([^\[\],\s]+)\s*\[([^\[\]]*)\]\s*(?:,|$)")


@dataclass(frozen=True)
class ShapeGroup:
    """The shapes of all inputs for one pass."""

    forward: Pass
    shapes: Mapping[str, Shape]
    is_timed: bool = True


def shape_group(ports: Sequence[Port], forward: Pass, *, is_timed: bool = True) -> ShapeGroup:
    return ShapeGroup(forward, {port.name: input_shape(port, forward) for port in ports}, is_timed)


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
        derivable = not port.is_cache or port.shape.count(None) == 2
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


def stateful_ports(ir: IR) -> list[Port]:
    return (
        list(ir.inputs) if ir.stateful else [*(port for port in ir.inputs if not port.is_cache), BEAM_INDEX]
    )


def decode_groups(ports: Sequence[Port], batch: int, context: int, new_tokens: int) -> list[ShapeGroup]:
    """A generation, in the order in which benchmark_app must be given it.

    The prompt, and what lies between sampled spans, runs as two untimed passes. The second is of one
    token, which warms the one-token kernels.
    benchmark_app spends its first group on filling the request and runs it last, so the last step leads.
    """
    steps, groups, cached = new_tokens - 1, [], 0
    spans = [range(context, context + steps)]
    if steps > _MOST_STEPS:
        starts = (context + (steps - _SPAN) * index // (_SPANS - 1) for index in range(_SPANS))
        spans = [range(start, start + _SPAN) for start in starts]
    for span in spans:
        filling = (Pass(batch, span.start - 1 - cached, cached), Pass(batch, 1, span.start - 1))
        groups += [shape_group(ports, forward, is_timed=False) for forward in filling]
        groups += [shape_group(ports, Pass(batch, 1, past)) for past in span]
        cached = span.stop
    return [groups[-1], *groups[:-1]]


def data_shape_entries(groups: Sequence[ShapeGroup]) -> list[str]:
    return [
        name + "".join(f"[{','.join(map(str, group.shapes[name]))}]" for group in groups)
        for name in groups[0].shapes
    ]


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

"""The order of one model's work: each variant is built when first needed, and deleted after its last use."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.sweeping.plan import Entry


@dataclass(frozen=True)
class Build:
    entry: Entry


@dataclass(frozen=True)
class Measure:
    group: list[Entry]


@dataclass(frozen=True)
class Delete:
    model: str
    variant: str


Step = Build | Measure | Delete


def steps_for(groups: Sequence[list[Entry]], *, deleting: bool) -> list[Step]:
    last_use = {
        variant: index for index, group in enumerate(groups) for entry in group for variant in entry.builds
    }
    steps: list[Step] = []
    for index, group in enumerate(groups):
        # Asked again for each group, as a case that this machine skips builds nothing.
        steps += map(Build, {entry.variants.name: entry for entry in group if entry.builds}.values())
        steps.append(Measure(group))
        if deleting:
            steps += [
                Delete(group[0].model.name, variant) for variant, last in last_use.items() if last == index
            ]
    return steps

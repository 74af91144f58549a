"""The targets that an engine knows by itself, such as URLs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ovbench.artifacts.artifact import Artifact
from ovbench.bench.workloads.registry import WORKLOADS
from ovbench.engines.registry import ENGINES
from ovbench.system.errors import InputError
from ovbench.system.settings import as_list


class Brought(NamedTuple):
    artifacts: dict[str, Artifact]  # By reference.
    engines: list[str]
    defaults: dict[str, Any]  # Of the command's keywords.


def brought_targets(references: Sequence[str], keywords: Mapping[str, Any]) -> Brought:
    brought, asked = Brought({}, [], {}), {str(name).lower() for name in as_list(keywords.get("workload"))}
    for name, engine in ENGINES.items():
        if not (found := engine(engine.settings_type.take(keywords)).targets_among(references)):
            continue
        offered = [workload.name for workload in WORKLOADS.values() if workload.kind in engine.kinds]
        if asked and asked.isdisjoint(offered):
            raise InputError(f"{next(iter(found))} can run only --workload {' or '.join(offered)}.")
        brought.artifacts.update(found)
        brought.engines.append(name)
        brought.defaults["workload"] = offered
        if found.keys() == set(references):  # None is known to be the least compressed.
            brought.defaults["baseline"] = next(iter(found.values())).name
    return brought

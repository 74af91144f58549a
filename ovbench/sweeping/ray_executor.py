"""Runs a sweep on a Ray cluster. A model stays on one node, which gives all its CPUs to one task."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovbench.errors import OvbenchError, summarize
from ovbench.results.store import RunFolder
from ovbench.sweeping import shipping
from ovbench.sweeping.journal import Journal, hidden_run_folder
from ovbench.sweeping.plan import Entry
from ovbench.sweeping.ray_cluster import connect, matching_nodes
from ovbench.sweeping.steps import Build, Measure, Step, steps_for
from ovbench.sweeping.worker import SweepWorker
from ovbench.system.console import say, warn
from ovbench.system.files import cache_folder

_MOST_LOSSES = 3  # A group that takes down this many workers is given up.
_NO_MEMORY = "Ray stopped it, as its node ran out of memory. Use a larger node, or a smaller case."
_SECONDS_FOR_A_NODE = 120  # To wait for one when none is left.


@dataclass
class _ModelWork:
    groups: list[list[Entry]]  # Still to be done.
    parcel: Any
    steps: deque[Step] = field(default_factory=deque)
    unbuilt: dict[str, str] = field(default_factory=dict)
    losses: int = 0


def run_on_ray(
    models: dict[str, list[list[Entry]]],
    worker: SweepWorker,
    journal: Journal,
    publish: Callable[[RunFolder], None],
    address: str | None,
) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices where the results belong.
        ray = connect(address, worker.settings.queue)
        try:
            _Driver(ray, worker, journal, publish, is_remote=address is not None).run(models)
        finally:
            ray.shutdown()


class _Driver:
    def __init__(
        self,
        ray: Any,
        worker: SweepWorker,
        journal: Journal,
        publish: Callable[[RunFolder], None],
        *,
        is_remote: bool,
    ) -> None:
        self._ray = ray
        folders = {name: worker.keywords[name].absolute() for name in ("out", "results")}
        self._worker = dataclasses.replace(worker, keywords=worker.keywords | folders)
        self._journal = journal
        self._publish = publish
        self._is_remote = is_remote
        self._task = ray.remote(max_retries=0, max_calls=1)(_perform)
        self._waiting: deque[_ModelWork] = deque()
        self._running: dict[Any, tuple[str, dict[str, float], _ModelWork, RunFolder | None]] = {}

    def run(self, models: dict[str, list[list[Entry]]]) -> None:
        settings = self._worker.settings
        for groups in models.values():
            parcel = shipping.pack_inputs(itertools.chain(*groups), self._worker.keywords)
            self._waiting.append(_ModelWork(list(groups), self._ray.put(parcel if self._is_remote else {})))
        last_active = time.monotonic()
        while self._waiting or self._running:
            busy = {node for node, *_ in self._running.values()}
            for node, resources in matching_nodes(self._ray, settings.queue).items():
                if self._waiting and node not in busy:
                    work = self._waiting.popleft()
                    work.steps, work.unbuilt = (
                        deque(steps_for(work.groups, deleting=settings.delete_variants)),
                        {},
                    )
                    say(f"{work.groups[0][0].model.name} goes to node {node[:8]}.")
                    self._start_next(node, resources, work)
            if self._running:
                for task in self._ray.wait(list(self._running), timeout=1)[0]:
                    self._collect(task)
                last_active = time.monotonic()
            elif time.monotonic() - last_active > _SECONDS_FOR_A_NODE:
                raise OvbenchError(
                    "No worker is left in the cluster. Start one, and the same command goes on."
                )
            else:
                time.sleep(1)

    def _start_next(self, node: str, resources: dict[str, float], work: _ModelWork) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        while (
            work.steps
            and isinstance(step := work.steps[0], Build)
            and step.entry.variants.name in work.unbuilt
        ):
            work.steps.popleft()
        if not work.steps:
            return
        attempt = self._journal.new_attempt() if isinstance(work.steps[0], Measure) else None
        asked = {
            name: amount
            for name, amount in self._worker.settings.queue.items()
            if name not in ("CPU", "GPU", "memory")
        }
        task = self._task.options(
            name=f"ovbench {type(work.steps[0]).__name__.lower()}",
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            resources=asked,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(
            work.steps[0],
            self._worker,
            work.parcel,
            work.unbuilt,
            self._journal.folder.name,
            attempt and attempt.run,
            self._is_remote,
        )
        self._running[task] = (node, resources, work, attempt)

    def _collect(self, task: Any) -> None:
        node, resources, work, attempt = self._running.pop(task)
        step = work.steps.popleft()
        try:
            outcome = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            if attempt:
                shutil.rmtree(attempt.path, ignore_errors=True)
            self._after_loss(work, step, error)
            return
        if isinstance(step, Build) and outcome:
            work.unbuilt[step.entry.variants.name] = outcome
        if attempt:
            shipping.write_tree(outcome, attempt.path)
            self._publish(attempt)
            work.groups.pop(0)
            work.losses = 0
        self._start_next(node, resources, work)

    def _after_loss(self, work: _ModelWork, step: Step, error: Exception) -> None:
        if not work.groups:
            return
        cause = summarize(getattr(error, "cause", None) or error)[:200]
        if not isinstance(error, self._ray.exceptions.OutOfMemoryError):
            work.losses += 1
            if work.losses < _MOST_LOSSES:
                warn(f"A worker was lost, so its cases run again ({cause}).")
            else:
                self._fail(work, work.groups[0], f"Its worker was lost {work.losses} times: {cause}")
        elif isinstance(step, Build):
            unbuilt = [entry for entry in work.groups[0] if entry.variants.name == step.entry.variants.name]
            self._fail(work, unbuilt, f"Its variant was not built. {_NO_MEMORY}")
        elif len(work.groups[0]) == 1:
            self._fail(work, work.groups[0], _NO_MEMORY)
        else:  # Ray does not say whose fault it was, so the largest runs apart.
            *others, largest = sorted(work.groups[0], key=lambda own: own.planned.candidate.weight_bytes or 0)
            work.groups[:1] = [others, [largest]]
            warn(f"A node ran out of memory, so {largest.variants.name} runs again apart from the others.")
        if work.groups:
            self._waiting.append(work)

    def _fail(self, work: _ModelWork, entries: list[Entry], reason: str) -> None:
        """Cases of the group that is next."""
        attempt, failed = self._journal.new_attempt(), {entry.key for entry in entries}
        for entry in entries:
            self._worker.ended(entry, attempt, "failed", reason).save()
        self._publish(attempt)
        left = [entry for entry in work.groups[0] if entry.key not in failed]
        work.groups[:1], work.losses = [left] if left else [], 0


def _perform(
    step: Step,
    worker: SweepWorker,
    parcel: shipping.Parcel,
    unbuilt: dict[str, str],
    sweep: str,
    run: str | None,
    is_remote: bool,
) -> shipping.Files | str | None:
    """Runs on the worker."""
    moved: dict[str, str] = {}
    if is_remote:
        home = Path(os.environ.get("OVBENCH_WORKER_FOLDER") or cache_folder() / "worker")
        moved = shipping.unpack_inputs(parcel, home / "inputs")
        folders = {"out": home / "models", "results": home / "results"}
        keywords = shipping.relocated_keywords(worker.keywords, moved) | folders
        worker = dataclasses.replace(worker, keywords=keywords)
    if isinstance(step, Build):
        return worker.build(shipping.relocated(step.entry, moved))
    if not isinstance(step, Measure):
        worker.delete(step.model, step.variant)
        return None
    folder = hidden_run_folder(worker.keywords["results"] / sweep, run)
    worker.run([shipping.relocated(entry, moved) for entry in step.group], unbuilt, folder)
    if not is_remote:
        return {}
    files = shipping.read_tree(folder.path, folder.path)
    shutil.rmtree(folder.path)
    return files

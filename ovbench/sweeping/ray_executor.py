"""Runs a sweep on a Ray cluster. A model stays on one node, which gives all its CPUs to one task."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovbench.results.store import RunFolder
from ovbench.sweeping import shipping
from ovbench.sweeping.journal import Journal, hidden_run_folder
from ovbench.sweeping.plan import Entry
from ovbench.sweeping.ray_cluster import connect, matching_nodes
from ovbench.sweeping.steps import Build, Measure, Step, steps_for
from ovbench.sweeping.worker import SweepWorker, Unbuilt
from ovbench.system.console import say, warn
from ovbench.system.errors import Cause, OvbenchError, summarize
from ovbench.system.files import cache_folder

_MOST_LOSSES = 3  # A group that takes down this many workers is given up.
_NO_MEMORY = OvbenchError(
    "Ray stopped it, as its node ran out of memory. Use a larger node, or a smaller case.",
    Cause.OUT_OF_MEMORY,
)
_SECONDS_FOR_A_NODE = 120  # To wait for one when none is left, or for the CPUs of one that others use.
_SECONDS_TO_START = 15  # A longer wait is said.


@dataclass(eq=False)
class _ModelWork:
    groups: list[list[Entry]]  # Still to be done.
    parcel: Any
    steps: deque[Step] = field(default_factory=deque)
    unbuilt: dict[str, OvbenchError] = field(default_factory=dict)
    losses: int = 0
    avoided: set[str] = field(default_factory=set)  # Nodes that could not run it.


@dataclass
class _Task:
    node: str
    resources: dict[str, float]
    work: _ModelWork
    attempt: RunFolder | None
    mark: str = field(default_factory=lambda: f"ovbench-{uuid.uuid4().hex}")  # It sets this key as it starts.
    sent: float = field(default_factory=time.monotonic)
    has_started: bool = False
    is_said_to_wait: bool = False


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
        self._running: dict[Any, _Task] = {}

    def run(self, models: dict[str, list[list[Entry]]]) -> None:
        for groups in models.values():
            parcel = shipping.pack_inputs(itertools.chain(*groups), self._worker.keywords)
            self._waiting.append(_ModelWork(list(groups), self._ray.put(parcel if self._is_remote else {})))
        last_active = time.monotonic()
        while self._waiting or self._running:
            for work in list(self._waiting):
                self._place(work)
            if self._running:
                for reference in self._ray.wait(list(self._running), timeout=1)[0]:
                    self._collect(reference)
                for reference, task in list(self._running.items()):
                    self._bound_wait(reference, task)
                last_active = time.monotonic()
            elif time.monotonic() - last_active > _SECONDS_FOR_A_NODE:
                raise OvbenchError(
                    "No worker is left in the cluster. Start one, and the same command goes on."
                )
            else:
                time.sleep(1)

    def _place(self, work: _ModelWork) -> None:
        """On an idle node, and on one that has failed it only when all have."""
        nodes = matching_nodes(self._ray, self._worker.settings.queue)
        busy = {task.node for task in self._running.values()}
        untried = [node for node in nodes if node not in work.avoided]
        if node := next((node for node in untried or nodes if node not in busy), None):
            self._waiting.remove(work)
            steps = steps_for(work.groups, deleting=self._worker.settings.delete_variants)
            work.steps, work.unbuilt = deque(steps), {}
            say(f"{work.groups[0][0].model.name} goes to node {node[:8]}.")
            self._start_next(node, nodes[node], work)

    def _has_other_node(self, work: _ModelWork) -> bool:
        return bool(matching_nodes(self._ray, self._worker.settings.queue).keys() - work.avoided)

    def _bound_wait(self, reference: Any, task: _Task) -> None:
        """A task takes all of its node's CPUs, so it cannot start while another job holds one."""
        from ray.experimental import internal_kv

        waited = time.monotonic() - task.sent
        if task.has_started or waited < _SECONDS_TO_START:
            return
        if internal_kv._internal_kv_exists(task.mark):
            task.has_started = True
        elif waited > _SECONDS_FOR_A_NODE:
            self._ray.cancel(reference)
            self._drop(reference).work.avoided.add(task.node)
            if not self._has_other_node(task.work):
                raise OvbenchError(
                    f"Another job holds the CPUs of node {task.node[:8]}, and no other node is left. "
                    "Stop that job or add a node, and the same command goes on."
                )
            self._waiting += [task.work] * bool(task.work.groups)
        elif not task.is_said_to_wait:
            task.is_said_to_wait = True
            say(
                f"Waiting up to {_SECONDS_FOR_A_NODE} s for node {task.node[:8]}, which another job holds ..."
            )

    def _drop(self, reference: Any) -> _Task:
        task = self._running.pop(reference)
        if task.attempt:
            shutil.rmtree(task.attempt.path, ignore_errors=True)
        return task

    def _start_next(self, node: str, resources: dict[str, float], work: _ModelWork) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if not work.steps:
            return
        attempt = self._journal.new_attempt() if isinstance(work.steps[0], Measure) else None
        asked = {
            name: amount
            for name, amount in self._worker.settings.queue.items()
            if name not in ("CPU", "GPU", "memory")
        }
        task = _Task(node, resources, work, attempt)
        reference = self._task.options(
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
            task.mark,
        )
        self._running[reference] = task

    def _collect(self, reference: Any) -> None:
        task = self._running[reference]
        work, attempt, step = task.work, task.attempt, task.work.steps.popleft()
        try:
            unbuilt, files = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            self._after_loss(self._drop(reference), step, error)
            return
        del self._running[reference]
        work.unbuilt |= unbuilt
        if attempt:
            shipping.write_tree(files, attempt.path)
            self._publish(attempt)
            work.groups.pop(0)
            work.losses = 0
        self._start_next(task.node, task.resources, work)

    def _after_loss(self, task: _Task, step: Step, error: Exception) -> None:
        work, node = task.work, task.node[:8]
        if not work.groups:
            return
        cause = summarize(getattr(error, "cause", None) or error)[:200]
        if isinstance(error, self._ray.exceptions.RayTaskError):  # It would raise the same again.
            work.avoided.add(task.node)
            if self._has_other_node(work):
                warn(f"Node {node} cannot run it, so it goes to another ({cause}).")
            else:
                self._fail(
                    work, work.groups[0], OvbenchError(f"No node could run it. Node {node} said: {cause}")
                )
        elif not isinstance(error, self._ray.exceptions.OutOfMemoryError):
            work.avoided.add(task.node)
            work.losses += 1
            if work.losses < _MOST_LOSSES:
                warn(f"A worker was lost, so its cases run again ({cause}).")
            else:
                lost = OvbenchError(f"Its worker was lost {work.losses} times: {cause}", Cause.LOST_WORKER)
                self._fail(work, work.groups[0], lost)
        elif isinstance(step, Build):
            unbuilt = [entry for entry in work.groups[0] if entry.variants.name == step.entry.variants.name]
            self._fail(work, unbuilt, _NO_MEMORY.after("Its variant was not built."))
        elif len(work.groups[0]) == 1:
            self._fail(work, work.groups[0], _NO_MEMORY)
        else:  # Ray does not say whose fault it was, so the largest runs apart.
            *others, largest = sorted(
                work.groups[0], key=lambda entry: entry.planned.artifact.weight_bytes or 0
            )
            work.groups[:1] = [others, [largest]]
            warn(f"A node ran out of memory, so {largest.variants.name} runs again apart from the others.")
        if work.groups:
            self._waiting.append(work)

    def _fail(self, work: _ModelWork, entries: list[Entry], error: OvbenchError) -> None:
        """Cases of the group that is next."""
        attempt, failed = self._journal.new_attempt(), {entry.key for entry in entries}
        for entry in entries:
            self._worker.ended(entry, attempt, error).save()
        self._publish(attempt)
        left = [entry for entry in work.groups[0] if entry.key not in failed]
        work.groups[:1], work.losses = [left] if left else [], 0


def _perform(
    step: Step,
    worker: SweepWorker,
    parcel: shipping.Parcel,
    unbuilt: dict[str, OvbenchError],
    sweep: str,
    run: str | None,
    is_remote: bool,
    mark: str,
) -> tuple[Unbuilt, shipping.Files]:
    """Runs on the worker."""
    from ray.experimental import internal_kv

    if internal_kv._internal_kv_initialized():
        internal_kv._internal_kv_put(mark, "started")
    moved: dict[str, str] = {}
    if is_remote:
        home = Path(os.environ.get("OVBENCH_WORKER_FOLDER") or cache_folder() / "worker")
        moved = shipping.unpack_inputs(parcel, home / "inputs")
        folders = {"out": home / "models", "results": home / "results"}
        keywords = shipping.relocated_keywords(worker.keywords, moved) | folders
        worker = dataclasses.replace(worker, keywords=keywords)
    if isinstance(step, Build):
        step = Build(shipping.relocated(step.entry, moved))
    elif isinstance(step, Measure):
        step = Measure([shipping.relocated(entry, moved) for entry in step.group])
    folder = hidden_run_folder(worker.keywords["results"] / sweep, run) if run else None
    failed = worker.perform(step, unbuilt, folder)
    if not (folder and is_remote):
        return failed, {}
    files = shipping.read_tree(folder.path, folder.path)
    shutil.rmtree(folder.path)
    return failed, files

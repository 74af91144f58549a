"""GenAI's pipeline, which is stepped one pass at a time."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.artifacts.batching import write_batching_graph
from ovbench.artifacts.ir import read_ir
from ovbench.artifacts.variant import MODEL_XML
from ovbench.engines.serving.traffic import Ask, Event
from ovbench.system.errors import summarize
from ovbench.system.scratch import scratch_folder

_DROPPED = "GenAI dropped it, as it does not fit the cache. Raise --cache-size."


class Pipeline:
    def __init__(
        self,
        xml: Path,
        library: Path | None,
        config: dict[str, Any],
        properties: dict[str, Any],
        **scheduling: int,
    ) -> None:
        scheduler, ir = genai.SchedulerConfig(), read_ir(xml)
        for name, value in scheduling.items():
            setattr(scheduler, name, value)
        properties = properties | ({"extensions": [str(library.absolute())]} if library else {})
        with scratch_folder() as folder:
            write_batching_graph(ir, library, config, folder / MODEL_XML)
            (folder / MODEL_XML).with_suffix(".bin").symlink_to(ir.bin.resolve())
            started = time.perf_counter()
            self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        os.environ.pop("OPENVINO_LOG_LEVEL", None)  # Logging must not be timed.
        self.compile_ms = 1000 * (time.perf_counter() - started)
        self._handles: dict[int, Any] = {}
        self._refused: list[Event] = []

    def add(self, request: int, ask: Ask) -> None:
        greedy = genai.GenerationConfig(max_new_tokens=ask.new_tokens, ignore_eos=True, do_sample=False)
        greedy.set_eos_token_id(0)  # It is ignored, but without a tokenizer GenAI would have none.
        try:
            tokens = ov.Tensor(np.array([ask.prompt], np.int64))
            self._handles[request] = self._pipeline.add_request(request, tokens, greedy)
        except RuntimeError as error:
            self._refused.append(Event(request, [], True, f"GenAI refused it: {summarize(error)}"))

    def step(self) -> list[Event]:
        events, self._refused = self._refused, []
        if self._handles:
            self._pipeline.step()
        for request, handle in list(self._handles.items()):
            tokens, status = list[int](), handle.get_status()
            while handle.can_read():
                tokens += (token for output in handle.read().values() for token in output.generated_ids)
            if status != genai.GenerationStatus.RUNNING:
                del self._handles[request]
                events.append(
                    Event(
                        request, tokens, True, None if status == genai.GenerationStatus.FINISHED else _DROPPED
                    )
                )
            elif tokens:
                events.append(Event(request, tokens))
        return events

    def cancel_all(self) -> None:
        """At the end, GenAI would report the requests that are still in flight as leaked memory."""
        for handle in self._handles.values():
            handle.cancel()
        self._handles.clear()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()

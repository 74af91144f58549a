"""GenAI's pipeline, which is stepped one pass at a time."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from ovbench.artifacts.batching import write_batching_graph
from ovbench.artifacts.genai_tokenizer import TOKENIZER_XMLS
from ovbench.artifacts.ir import read_ir
from ovbench.artifacts.server.drafts import USUAL_GUESSES, WHOLE_PROMPTS, draft_properties, guessing
from ovbench.artifacts.variant import MODEL_XML
from ovbench.engines.serving.traffic import Ask, Event
from ovbench.system.errors import summarize
from ovbench.system.scratch import scratch_folder

_DROPPED = "GenAI dropped it, as it does not fit the cache. Raise --cache-size."


class Pipeline:
    guesses = USUAL_GUESSES  # With a draft, for the requests from now on.

    def __init__(
        self,
        xml: Path,
        library: Path | None,
        config: dict[str, Any],
        properties: dict[str, Any],
        ends: Collection[int] = (),
        draft: str | tuple[Path, dict[str, Any]] | None = None,  # lookup, or a graph with its config.
        **scheduling: int,
    ) -> None:
        scheduler, self._ends, self._draft = genai.SchedulerConfig(), set(ends), draft
        for name, value in scheduling.items():
            setattr(scheduler, name, value)
        properties = properties | ({"extensions": [str(library.absolute())]} if library else {})
        with scratch_folder() as folder:
            _write_graph(xml, library, config, folder)
            if isinstance(draft, tuple):
                scheduler.max_num_batched_tokens = WHOLE_PROMPTS
                _write_tokenizer(folder)
                graph = _write_graph(draft[0], library, draft[1], folder / "draft")
                properties |= draft_properties(graph, folder, properties)
            elif draft:
                properties |= draft_properties(draft, folder, properties)
            started = time.perf_counter()
            self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        os.environ.pop("OPENVINO_LOG_LEVEL", None)  # Logging must not be timed.
        self.compile_ms = 1000 * (time.perf_counter() - started)
        self._handles: dict[int, Any] = {}
        self._refused: list[Event] = []

    def add(self, request: int, ask: Ask) -> None:
        settings = guessing(str(self._draft), self.guesses) if self._draft else {}
        greedy = genai.GenerationConfig(
            max_new_tokens=ask.new_tokens, ignore_eos=not self._ends, stop_token_ids=self._ends, **settings
        )
        greedy.set_eos_token_id(min(self._ends, default=0))  # Without a tokenizer, GenAI would have none.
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


def _write_graph(xml: Path, library: Path | None, config: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    write_batching_graph(ir := read_ir(xml), library, config, folder / MODEL_XML)
    (folder / MODEL_XML).with_suffix(".bin").symlink_to(ir.bin.resolve())
    return folder / MODEL_XML


def _write_tokenizer(folder: Path) -> None:
    """One that reads nothing. Requests are tokens, but GenAI compares the two models' tokenizers."""
    text = ops.parameter([-1], ov.Type.string)
    outputs = [ops.unsqueeze(ops.shape_of(text), 0) for _ in range(2)]
    for output, name in zip(outputs, ("input_ids", "attention_mask"), strict=True):
        output.output(0).set_names({name})
    ov.save_model(ov.Model(outputs, [text]), folder / TOKENIZER_XMLS[0])

"""The process that runs GenAI, whose passes would block a web server: they keep Python's lock.

It reads lines of JSON, each a request or the id of one to cancel, and writes a line for each pass.
"""

import json
import os
import select
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from .deployment import BLOCK_TOKENS, Deployment
from .drafts import LOOKUP, WHOLE_PROMPTS, draft_properties, guessing
from .grammar import structured_output

_Order = dict[str, Any]


class _Channel:
    def __init__(self) -> None:
        self._unread, self._output = b"", os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # GenAI logs to stdout.

    def receive(self, *, waits: bool) -> list[Any]:
        while select.select([0], [], [], None if waits and b"\n" not in self._unread else 0)[0]:
            self._unread += os.read(0, 1 << 16) or os._exit(0)
        *lines, self._unread = self._unread.split(b"\n")
        return list(map(json.loads, lines))

    def send(self, message: object) -> None:
        print(json.dumps(message), file=self._output, flush=True)


def load_pipeline(folder: Path, deployment: Deployment, *, drafts: bool = False) -> Any:
    graph, tokenizer = folder / (deployment.graph_folder or ""), genai.Tokenizer(folder)
    library = {"extensions": [str(folder / deployment.library)]} if deployment.library else {}
    if not deployment.is_paged:
        return genai.LLMPipeline(
            graph, tokenizer, "CPU", ATTENTION_BACKEND="SDPA", **deployment.properties, **library
        )
    scheduler, is_whole = genai.SchedulerConfig(), bool(deployment.rope_switch)
    scheduler.num_kv_blocks = (deployment.cache_tokens or 0) // BLOCK_TOKENS
    scheduler.enable_prefix_caching = deployment.has_prefix_cache
    scheduler.dynamic_split_fuse = not is_whole  # With long rope, a prompt must run in one pass.
    scheduler.max_num_batched_tokens = max(deployment.batched_tokens, deployment.most_tokens * is_whole)
    scheduler.max_num_seqs = min(deployment.max_requests, deployment.batched_tokens)
    properties = deployment.properties | library
    if drafts and (draft := deployment.draft):
        scheduler.max_num_batched_tokens = deployment.batched_tokens if draft == LOOKUP else WHOLE_PROMPTS
        properties |= draft_properties(
            draft if draft == LOOKUP else folder / draft / "openvino_model.xml", folder, properties
        )
    return genai.ContinuousBatchingPipeline(graph, tokenizer, scheduler, "CPU", **properties)


def _arguments(order: _Order) -> tuple[Any, Any]:
    settings = order["settings"]
    config = genai.GenerationConfig(**settings | {"stop_token_ids": set(settings["stop_token_ids"])})
    if order["grammar"]:
        config.structured_output_config = structured_output(order["grammar"])
    return ov.Tensor(np.array([order["prompt"]], np.int64)), config


def _run_together(plain: Any, drafting: Any, deployment: Deployment, channel: _Channel) -> None:
    pipelines, handles = [plain, drafting] if drafting else [plain], dict[int, Any]()
    reserved: dict[int, int] = {}  # The room of each request that has a draft.

    def add(order: _Order) -> Any:
        """Each pipeline reads all the weights, so while the plain one runs, all go there."""
        room = (
            len(order["prompt"])
            + order["settings"]["max_new_tokens"]
            + deployment.draft_tokens
            + 2 * BLOCK_TOKENS
        )
        fits = room + sum(reserved.values()) <= (deployment.cache_tokens or 0)
        if not (deployment.draft and fits and _is_plainly_greedy(order)) or plain.has_non_finished_requests():
            return plain.add_request(order["id"], *_arguments(order))
        reserved[order["id"]] = room
        order["settings"] |= guessing(deployment.draft, deployment.draft_tokens)
        return drafting.add_request(order["id"], *_arguments(order))

    while True:
        for order in channel.receive(
            waits=not any(pipeline.has_non_finished_requests() for pipeline in pipelines)
        ):
            if isinstance(order, dict):
                handles[order["id"]] = add(order)
            elif order in handles:
                handles.pop(order).cancel()
        for pipeline in pipelines:
            if pipeline.has_non_finished_requests():
                pipeline.step()
        events = []
        for number, handle in list(handles.items()):
            tokens, status = list[int](), handle.get_status()
            while handle.can_read():
                tokens += (token for output in handle.read().values() for token in output.generated_ids)
            if has_ended := status != genai.GenerationStatus.RUNNING:
                del handles[number]
            error = "It did not fit the cache." if status == genai.GenerationStatus.IGNORED else None
            events += [[number, tokens, has_ended, error]] * bool(tokens or has_ended)
        for number in reserved.keys() - handles.keys():
            del reserved[number]
        if events:
            channel.send(events)


def _is_plainly_greedy(order: _Order) -> bool:
    """Only then does a draft give the same answer. A sample with one can break GenAI's pipeline."""
    settings = order["settings"]
    has_floor = settings["min_new_tokens"] and not settings["ignore_eos"]
    penalties = [settings[f"{name}_penalty"] for name in ("presence", "frequency", "repetition")]
    return not (order["grammar"] or settings["do_sample"] or has_floor) and penalties == [0, 0, 1]


class _Streamer(genai.StreamerBase):
    def __init__(self, take: Callable[[list[int]], bool]) -> None:
        super().__init__()
        self._take = take

    def write(self, tokens: int | list[int]) -> Any:
        goes_on = self._take(tokens if isinstance(tokens, list) else [tokens])
        return genai.StreamingStatus.RUNNING if goes_on else genai.StreamingStatus.CANCEL

    def end(self) -> None:
        pass


def _run_in_turn(pipeline: Any, channel: _Channel) -> None:
    orders: dict[int, _Order] = {}

    def look(*, waits: bool = False) -> None:
        for order in channel.receive(waits=waits):
            if isinstance(order, dict):
                orders[order["id"]] = order
            else:
                orders.pop(order, None)

    def take(tokens: list[int]) -> bool:
        channel.send([[number, tokens, False, None]])
        look()
        return number in orders

    while True:
        look(waits=not orders)
        if (number := next(iter(orders), None)) is None:
            continue
        error = None
        try:
            pipeline.generate(*_arguments(orders[number]), _Streamer(take))
        except RuntimeError as failure:
            error = (
                str(failure).strip().rpartition("\n")[2].rpartition(".cc:")[2].lstrip("0123456789: ")[:200]
            )
        orders.pop(number, None)
        channel.send([[number, [], True, error]])


def _empty_pipeline(folder: Path, vocabulary: int) -> Any:
    """Of a model whose logits are all 0. GenAI can try a grammar only by generating."""
    tokens, mask, beams = (
        ops.parameter(shape, kind, name=name)
        for name, shape, kind in (
            ("input_ids", [-1, -1], np.int64),
            ("attention_mask", [-1, -1], np.int64),
            ("beam_idx", [-1], np.int32),
        )
    )
    logits = ops.multiply(ops.unsqueeze(ops.convert(tokens, np.float32), 2), np.zeros(vocabulary, np.float32))
    logits.output(0).set_names({"logits"})
    with tempfile.TemporaryDirectory() as empty:
        ov.save_model(ov.Model([logits], [tokens, mask, beams]), Path(empty, "openvino_model.xml"))
        return genai.LLMPipeline(
            empty, genai.Tokenizer(folder), "CPU", ATTENTION_BACKEND="SDPA", INFERENCE_NUM_THREADS=1
        )


def main() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):  # It ends when the server has no more use for it.
        signal.signal(ending, signal.SIG_IGN)
    channel, folder, deployment = _Channel(), Path(sys.argv[2]), Deployment(**json.loads(sys.argv[3]))
    is_model = sys.argv[1] == "model"
    pipeline = (
        load_pipeline(folder, deployment) if is_model else _empty_pipeline(folder, deployment.vocabulary)
    )
    drafting = load_pipeline(folder, deployment, drafts=True) if is_model and deployment.draft else None
    channel.send([])
    if is_model and deployment.is_paged:
        _run_together(pipeline, drafting, deployment, channel)
    else:
        _run_in_turn(pipeline, channel)


if __name__ == "__main__":
    main()

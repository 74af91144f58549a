"""One pass through the model for all the variants that see the same weights and the same text."""

import functools
from collections.abc import Sequence

import torch

from ovbench.compress.draft import Draft
from ovbench.compress.encoded import Encoded
from ovbench.compress.hollow import Block, HollowModel, Slot
from ovbench.compress.prune.blocks import prune_block
from ovbench.compress.quantize import Observed, encode_w8a8, encode_weights
from ovbench.compress.recipe import Prune
from ovbench.compress.resume import Bookmark
from ovbench.compress.sensitivity import PROBE_WINDOWS, hidden_distance, logit_distance
from ovbench.compress.stream import Stream
from ovbench.compress.synthetic import prune_at_random, quantize_unmeasured
from ovbench.console import Progress, say


def walk(
    model: HollowModel, drafts: Sequence[Draft], windows: torch.Tensor | None, prune: Prune | None
) -> None:
    names, bookmark = ", ".join(draft.job.name for draft in drafts), Bookmark(drafts)
    finished, hidden = bookmark.restore()
    if finished:
        say(f"{names}: resuming after block {finished} of {len(model.blocks)}.")
    work = "reading" if windows is None else f"{len(windows)} x {windows.shape[1]} tokens through"
    blocks = model.blocks[finished:]
    progress = Progress(f"{names}: {work} {len(blocks)} blocks and the head", len(blocks) + 1)
    stream = None if windows is None else Stream(model, windows, hidden)
    del hidden
    if not finished:
        with model.filled([model.embedding]):
            for draft in drafts:
                draft.add(model.embedding, encode_weights(model.embedding, draft.job.recipe.quantize))
    for number, block in enumerate(blocks, start=finished + 1):
        with model.filled(block.slots):
            if prune and model.source.synthetic:
                for slot in block.slots:
                    prune_at_random(slot, prune)
            elif prune:
                prune_block(block, stream, prune)
            _write(model, block.slots, drafts, _observe_block(block, stream) if stream else None)
        bookmark.save(number, stream.hidden if stream else [])
        progress.advance()
    with model.filled([model.head]):
        _write(model, [model.head], drafts, _observe_head(model.head, stream) if stream else None)
    bookmark.remove()
    progress.advance()


def _observe_block(block: Block, stream: Stream) -> Observed:
    observed = Observed(block.groups, functools.partial(stream.run, block), hidden_distance)
    probe_inputs = stream.hidden[:PROBE_WINDOWS]
    with observed.watching():
        stream.advance(block)
    observed.probes = list(zip(probe_inputs, stream.hidden, strict=False))
    return observed


def _observe_head(head: Slot, stream: Stream) -> Observed:
    observed = Observed([(head,)], head, logit_distance)
    for hidden in stream.hidden:
        x = stream.head_input(hidden)
        observed.note_input((head,), x)
        if len(observed.probes) < PROBE_WINDOWS:
            observed.probes.append((x, head(x)))
    return observed


def _write(
    model: HollowModel, slots: Sequence[Slot], drafts: Sequence[Draft], observed: Observed | None
) -> None:
    for draft in drafts:
        settings = draft.job.recipe.quantize
        with_int8_input: dict[Slot, Encoded] = {}
        if settings:
            assert observed is not None
            if model.source.synthetic:
                with_int8_input = quantize_unmeasured(
                    observed.extremes, settings, model.source.float_activations
                )
            else:
                with_int8_input, errors = encode_w8a8(observed, settings)
                draft.state.activation_errors |= errors
        for slot in slots:
            if slot in with_int8_input:
                draft.add(slot, with_int8_input[slot])
            elif slot is model.head and model.ties_head:
                draft.share(slot, model.embedding)
            else:
                pruned = draft.job.recipe.prune is not None and slot is not model.head
                draft.add(slot, encode_weights(slot, settings, pruned=pruned))

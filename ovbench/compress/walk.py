"""One pass through the model for all the variants that see the same weights and the same text."""

import functools
from collections.abc import Sequence

import torch

from ovbench.compress import nncf_4bit, synthetic
from ovbench.compress.draft import Draft
from ovbench.compress.encoded import Encoded
from ovbench.compress.hollow import Block, Group, HollowModel, Slot
from ovbench.compress.keep import encode_as_stored
from ovbench.compress.prune.blocks import prune_block
from ovbench.compress.prune.rates import block_settings, layer_settings
from ovbench.compress.quantize import Observed, encode_4bit, encode_w8a8, encode_weights
from ovbench.compress.recipe import Prune, Quantize, Recipe, Recover
from ovbench.compress.recover import recover_block, recover_logits
from ovbench.compress.resume import Bookmark
from ovbench.compress.sensitivity import PROBE_WINDOWS, hidden_distance, logit_distance
from ovbench.compress.stream import Stream
from ovbench.console import Progress, say


def walk(
    model: HollowModel,
    drafts: Sequence[Draft],
    windows: torch.Tensor | None,
    prune: Prune | None = None,
    recover: Recover | None = None,
) -> None:
    names, bookmark = ", ".join(draft.job.name for draft in drafts), Bookmark(drafts)
    finished, saved = bookmark.restore()
    if finished:
        say(f"{names}: resuming after block {finished} of {len(model.blocks)}.")
    work = "reading" if windows is None else f"{len(windows)} x {windows.shape[1]} tokens through"
    blocks = model.blocks[finished:]
    progress = Progress(f"{names}: {work} {len(blocks)} blocks and the head", len(blocks) + 1)
    stream = None if windows is None else Stream(model, windows, saved[: len(windows)])
    # What the dense model makes of the same windows.
    dense = Stream(model, windows, saved[len(windows) :]) if recover and windows is not None else None
    del saved
    rates = block_settings(model, windows, prune) if prune else {}
    if not finished:
        with model.filled([model.embedding]):
            for draft in drafts:
                draft.add(model.embedding, _encode_alone(model, model.embedding, draft.job.recipe))
    for number, block in enumerate(blocks, start=finished + 1):
        with model.filled(block.slots):
            if dense:
                dense.advance(block)
            if prune and model.source.synthetic:
                for slot, settings in layer_settings(block, rates[block]).items():
                    synthetic.prune_at_random(slot, settings)
            elif prune:
                prune_block(block, stream, rates[block])
            if recover and stream and dense:
                recover_block(block, stream, dense, recover)
                if block is model.blocks[-1]:
                    with model.filled([model.head]):
                        recover_logits(block, stream, dense, recover)
            _write(model, block.groups, drafts, _observe_block(block, stream, drafts) if stream else None)
        bookmark.save(number, [hidden for part in (stream, dense) if part for hidden in part.hidden])
        progress.advance()
    with model.filled([model.head]):
        measures_head = stream and any(
            _has_int8_input(model.head, model, draft.job.recipe.quantize) for draft in drafts
        )
        _write(
            model,
            [(model.head,)],
            drafts,
            _observe_head(model.head, stream) if stream and measures_head else None,
        )
    bookmark.remove()
    progress.advance()


def _observe_block(block: Block, stream: Stream, drafts: Sequence[Draft]) -> Observed:
    schemes = [settings for draft in drafts if (settings := draft.job.recipe.quantize) and settings.is_4bit]
    tokens = max(
        (nncf_4bit.GPTQ_TOKENS if settings.gptq else nncf_4bit.TOKENS for settings in schemes), default=0
    )
    observed = Observed(
        block.groups, functools.partial(stream.run, block), hidden_distance, -(-tokens // len(stream.hidden))
    )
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


def _has_int8_input(slot: Slot, model: HollowModel, settings: Quantize | None) -> bool:
    """Whether it may. Scales for each token would keep the head from being given the last token alone."""
    return bool(
        settings and (settings.scheme == "w8a8" or (settings.has_int8_inputs and slot is not model.head))
    )


def _write(
    model: HollowModel, groups: Sequence[Group], drafts: Sequence[Draft], observed: Observed | None
) -> None:
    for draft in drafts:
        recipe, special = draft.job.recipe, _encode_together(model, groups, draft, observed)
        for slot in (slot for group in groups for slot in group):
            if slot in special:
                draft.add(slot, special.pop(slot))
            elif slot is model.head and model.ties_head:
                draft.share(slot, model.embedding)
            else:
                draft.add(slot, _encode_alone(model, slot, recipe))


def _encode_alone(model: HollowModel, slot: Slot, recipe: Recipe) -> Encoded:
    in_block = slot not in (model.embedding, model.head)
    if recipe.quantize and recipe.quantize.scheme == "keep":
        return encode_as_stored(slot, model.weights, recipe.quantize, in_block=in_block)
    return encode_weights(slot, recipe.quantize, pruned=in_block and recipe.prune is not None)


def _encode_together(
    model: HollowModel, groups: Sequence[Group], draft: Draft, observed: Observed | None
) -> dict[Slot, Encoded]:
    """The layers that take more than rounding each alone."""
    settings, first, source = draft.job.recipe.quantize, groups[0][0], model.source
    if settings and settings.is_4bit and first is not model.head:
        return (
            synthetic.round_4bit(groups, settings)
            if source.synthetic
            else encode_4bit(groups, observed, settings)
        )
    if not (settings and observed and _has_int8_input(first, model, settings)):
        return {}
    if source.synthetic:
        return synthetic.quantize_unmeasured(observed.extremes, settings, source.float_activations)
    encoded, errors = encode_w8a8(observed, settings)
    draft.state.activation_errors |= errors
    return encoded

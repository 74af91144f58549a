"""One pass through the model for all the variants that see the same weights and the same text."""

import functools
import itertools
from collections.abc import Sequence

import torch

from ovbench.compression.assemble.draft import Draft
from ovbench.compression.prune.at_random import prune_at_random
from ovbench.compression.prune.blocks import prune_block
from ovbench.compression.prune.rates import block_settings, layer_settings
from ovbench.compression.recipe.schema import Prune, Recipe, Recover
from ovbench.compression.resume import Bookmark
from ovbench.compression.schemes.base import PROBE_WINDOWS
from ovbench.compression.schemes.encoded import Encoded
from ovbench.compression.schemes.observed import Observed
from ovbench.compression.schemes.sensitivity import hidden_distance, logit_distance
from ovbench.compression.train.recover import recover_block, recover_logits
from ovbench.models.activations import Activations, can_resume_from
from ovbench.models.meta_model import MetaModel
from ovbench.models.products import rough_layers
from ovbench.models.slots import Block, Group, Slot
from ovbench.system.console import Progress, counted, say


def walk(
    model: MetaModel,
    drafts: Sequence[Draft],
    windows: torch.Tensor | None,
    prune: Prune | None = None,
    recover: Recover | None = None,
) -> None:
    names, bookmark = ", ".join(draft.job.name for draft in drafts), Bookmark(drafts)
    finished, saved = bookmark.restore()
    if finished:
        say(f"{names}: resuming after block {finished} of {len(model.blocks)}.")
    scheme = drafts[0].job.recipe.scheme
    fitter = None if windows is None or model.source.synthetic else scheme.block_fitter(model, windows)
    work = "reading" if windows is None else f"{len(windows)} x {windows.shape[1]} tokens through"
    blocks = model.blocks[finished:]
    progress = Progress(f"{names}: {work} {counted(len(blocks), 'block')} and the head", len(blocks) + 1)
    activations = dense = None  # The second is what the dense model makes of the same windows.
    if windows is not None and (recover or (fitter and fitter.tunes)):
        activations, dense = (
            Activations(model, windows, part) for part in (saved[: len(windows)], saved[len(windows) :])
        )
    elif windows is not None:
        activations = Activations(model, windows, saved, in_batches=bool(fitter))
    del saved
    rates = block_settings(model, windows, prune) if prune else {}
    fits_head = bool(fitter and fitter.fits_head)
    tables = [model.embedding] * (not (fits_head and model.ties_head)) + model.block_tables
    for table in () if finished else tables:
        with model.filled([table]):
            for draft in drafts:
                draft.add(table, _encode_alone(model, table, draft.job.recipe))
    for number, block in enumerate(blocks, start=finished + 1):
        with model.filled(block.slots):
            if prune or recover:
                _prune(model, block, rates.get(block), recover, activations, dense)
            elif dense:
                dense.advance(block)
            if fitter and activations:
                for (slot, encoded), draft in itertools.product(
                    fitter.fit(block, activations, dense).items(), drafts
                ):
                    draft.add(slot, encoded)
            else:
                observed = _observe_block(block, activations, drafts) if activations else None
                _write(model, block.groups, drafts, observed)
        for draft in drafts:
            draft.write_experts(block)
        under_way = [hidden for part in (activations, dense) if part for hidden in part.hidden]
        if all(map(can_resume_from, under_way)):
            bookmark.save(number, under_way)
        progress.advance()
    with model.filled([model.head]):
        if fits_head and fitter and activations:
            _write_fitted_head(model, fitter.fit_head(model.head, activations), drafts)
        else:
            is_observed = any(draft.job.recipe.scheme.observes_head for draft in drafts)
            observed = _observe_head(model.head, activations) if activations and is_observed else None
            _write(model, [(model.head,)], drafts, observed)
    bookmark.remove()
    progress.advance()


@rough_layers()
def _prune(
    model: MetaModel,
    block: Block,
    settings: Prune | None,
    recover: Recover | None,
    activations: Activations | None,
    dense: Activations | None,
) -> None:
    if dense:
        dense.advance(block)
    if settings and model.source.synthetic:
        for slot, of_layer in layer_settings(block, settings).items():
            prune_at_random(slot, of_layer)
    elif settings:
        prune_block(block, activations, settings)
    if recover and activations and dense:
        recover_block(block, activations, dense, recover)
        if block is model.blocks[-1]:
            with model.filled([model.head]):
                recover_logits(block, activations, dense, recover)


def _write_fitted_head(model: MetaModel, encoded: Encoded, drafts: Sequence[Draft]) -> None:
    for draft in drafts:
        draft.add(model.head, encoded)
        if model.ties_head:
            draft.share(model.embedding, model.head)


def _observe_block(block: Block, activations: Activations, drafts: Sequence[Draft]) -> Observed:
    tokens = max(draft.job.recipe.scheme.observed_tokens for draft in drafts)
    observed = Observed(
        # Only samples are of use for experts, which OpenVINO never gives int8 activations.
        [group for group in block.groups if tokens or not group[0].stack],
        functools.partial(activations.run, block),
        hidden_distance,
        -(-tokens // len(activations.hidden)),
    )
    probe_inputs = activations.hidden[:PROBE_WINDOWS]
    with observed.watching():
        activations.advance(block)
    observed.probes = list(zip(probe_inputs, activations.hidden, strict=False))
    return observed


def _observe_head(head: Slot, activations: Activations) -> Observed:
    observed = Observed([(head,)], head, logit_distance)
    for hidden in activations.hidden:
        x = activations.head_input(hidden)
        observed.note_input((head,), x)
        if len(observed.probes) < PROBE_WINDOWS:
            observed.probes.append((x, head(x)))
    return observed


def _write(
    model: MetaModel, groups: Sequence[Group], drafts: Sequence[Draft], observed: Observed | None
) -> None:
    for draft in drafts:
        recipe = draft.job.recipe
        special, errors = recipe.scheme.encode_together(model, groups, observed)
        draft.state.activation_errors |= errors
        for slot in (slot for group in groups for slot in group):
            if slot in special:
                draft.add(slot, special.pop(slot))
            elif slot is model.head and model.ties_head:
                draft.share(slot, model.embedding)
            else:
                draft.add(slot, _encode_alone(model, slot, recipe))


def _encode_alone(model: MetaModel, slot: Slot, recipe: Recipe) -> Encoded:
    pruned = recipe.prune is not None and slot not in model.ends
    return recipe.scheme.encode_alone(model, slot, pruned=pruned)

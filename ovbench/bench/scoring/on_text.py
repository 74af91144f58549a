"""One variant's score on the text, stage by stage, against its source."""

from dataclasses import dataclass

import numpy as np

from ovbench.artifacts.artifact import Artifact
from ovbench.bench.scoring.perplexity import Tally, score_windows
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.settings import TextScoring
from ovbench.bench.scoring.sources import Sources
from ovbench.bench.scoring.stages import LEAST_WINDOWS, LEAST_WINDOWS_OF_FLOATS, is_settled, stages_of
from ovbench.bench.scoring.windows import Windows
from ovbench.engines.base import Scored
from ovbench.results.fields import known
from ovbench.results.store import Record
from ovbench.system.child import call_in_child
from ovbench.system.console import say, warn
from ovbench.text import overlap
from ovbench.text.chats import names_held_out_chats


@dataclass
class TextScorer:
    options: TextScoring
    sources: Sources
    trust_remote_code: bool
    with_samples: bool
    in_stages: bool = False  # Whether a score stops once it is clearly within or past the budget.

    def stages(self, windows: Windows, *, of_floats: bool = False) -> list[tuple[int, ...]]:
        stages = stages_of(windows, LEAST_WINDOWS_OF_FLOATS if of_floats else LEAST_WINDOWS)
        return stages if self.in_stages else stages[-1:]

    def score(
        self, model: Scored, artifact: Artifact, windows: Windows, reference: Reference | None, record: Record
    ) -> None:
        for note in windows.cut.notes:
            record.note(note)
        _note_overlap(artifact, windows, record)
        is_own = bool(reference and reference.source.content_hash == artifact.source_hash)
        limits = self.options.limits(from_own_source=is_own)
        is_alike = reference and _predicts_same_tokens(reference, windows, artifact, is_own=is_own)
        tally = self._run_stages(model, Tally(windows, limits), reference if is_alike else None, record)
        record.correct(inference_precision=tally.precision)
        record.result.quality = quality = tally.quality()
        if reference and not is_alike:
            quality.reference_losses, ratio = _by_bytes(self.sources.losses(reference), reference, windows)
            quality.token_ratio = None if is_own else ratio
        if reference and not is_own:
            quality.reference_model = name = reference.source.name
            record.note(f"Its quality is held against {name}, and not against its own source.")
        elif reference and not (is_alike and reference.windows.digest == windows.digest):
            record.note(
                "Its chat template or tokenizer gives other tokens than its source's"
                + ("." if is_alike else ", so it has no KL divergence. Copy the source's files into it.")
            )

    def _run_stages(self, model: Scored, tally: Tally, reference: Reference | None, record: Record) -> Tally:
        stages = self.stages(tally.windows, of_floats=record.result.subject.is_untouched)[
            0 if reference else -1 :
        ]
        while True:
            if reference:
                self.sources.store_logits(reference, stages[0])
            # One process goes as far as the source has run.
            ready = [stages[0], *(stage for stage in stages[1:] if not known(reference).missing(stage))]
            given = (model, tally, ready, reference, self.with_samples, self.trust_remote_code)
            tally = call_in_child(score_windows, *given)
            for prompt, continuation in tally.samples:  # They quote the text, so no result holds them.
                say(f"{model.case.short_name} continues {prompt!r} with {continuation!r}")
            if not (stages := stages[len(ready) :]) or is_settled(tally.quality()):
                return tally


def _predicts_same_tokens(
    reference: Reference, windows: Windows, artifact: Artifact, *, is_own: bool
) -> bool:
    theirs = reference.windows
    has_same_head = is_own or reference.source.config.get("vocab_size") == artifact.vocabulary
    # A template that differs only in how it asks for an answer would pass unseen.
    hides_a_change = is_own and theirs.digest == windows.digest and theirs.cut.asking != windows.cut.asking
    return has_same_head and theirs.score_the_same_tokens(windows) and not hides_a_change


def _by_bytes(losses: list[float], reference: Reference, windows: Windows) -> tuple[list[float], float]:
    """The reference's losses on as many bytes, for each of this model's tokens. Also the ratio of tokens."""
    ours, theirs = (
        np.maximum(1, [window.scored_bytes for window in side.cut.windows])
        for side in (windows, reference.windows)
    )
    tokens = reference.windows.counts * ours / theirs
    return (losses * tokens / windows.counts).tolist(), float(windows.counts.sum() / tokens.sum())


def _note_overlap(artifact: Artifact, windows: Windows, record: Record) -> None:
    calibration = artifact.origin.calibration if artifact.origin else None
    # Held-out chats have other questions. The stock phrases of their answers will be in deployment too.
    if calibration is None or (calibration.is_chats and names_held_out_chats(windows.text.name)):
        return
    scored = windows.text.content[: sum(window.scored_bytes for window in windows.cut.windows)]
    share = 1 if calibration.sha256 == windows.text.sha256 else overlap.share_in(calibration.sketch, scored)
    if share >= overlap.TELLING_SHARE:
        record.note(
            f"About {share:.0%} of the scored text overlaps its calibration text, "
            "which flatters it. Use other --data."
        )
        warn(f"{record.result.case.variant}: {record.result.notes[-1].text}")

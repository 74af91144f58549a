"""The rows of several models or caches as those of one decision."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.results.fields import Row, known
from ovbench.results.rows import make_rows
from ovbench.results.speedups import paired_ratio, ratio_keys, speedup_keys
from ovbench.results.store import Record


def joined(records: Sequence[Record], models: Sequence[str]) -> list[Row]:
    """Each speed-up is against the first model's baseline. Of several, a variant has its model's name.

    A model that needs more tokens for the same text has more to do, so its speed-up is that much smaller.
    """
    first_model, prefixes, rows = models[0], prefixes_of(models), make_rows(records)
    results = {record.shown_path: record.result for record in records}
    baseline = next((row for row in rows if row.model == first_model and row.is_baseline), None)
    reference, together = results[known(baseline.result)] if baseline else None, []
    for row in rows:
        if row.model != first_model:
            row = replace(row, baseline=None, speedup=None, speedup_low=None, speedup_high=None, verdict=None)
        if reference and row.phase in ("prefill", "decode") and not row.baseline:
            result = results[known(row.result)]
            row = replace(row, **speedup_keys(result, reference, row.phase))
            if row.token_ratio and (ratio := paired_ratio(reference, result, known(row.phase))):
                row = replace(
                    row, **ratio_keys(ratio.times(1 / row.token_ratio), result, reference, paired=True)
                )
        against = row.baseline and prefixes.get(first_model, "") + row.baseline
        together.append(replace(row, variant=prefixes.get(row.model, "") + row.variant, baseline=against))
    return together


def prefixes_of(models: Sequence[str]) -> dict[str, str]:
    return {model: f"{name}/" * (len(models) > 1) for model, name in short_names(models).items()}


def short_names(models: Sequence[str]) -> dict[str, str]:
    """Without the first and last words that all share, as whole names are too long for tables and plots."""
    names = [model.split("-") for model in models]
    start = len(os.path.commonprefix([words[:-1] for words in names]))  # noqa: RUF071
    end = len(os.path.commonprefix([words[:start:-1] for words in names]))  # noqa: RUF071
    return {"-".join(words): "-".join(words[start : len(words) - end]) for words in names}


def own_name(row: Row) -> str:
    return row.variant.rpartition("/")[2]


def tokenizer_sentences(rows: Sequence[Row], first_model: str) -> Iterator[str]:
    for model, ratio in {row.model: row.token_ratio for row in rows if row.token_ratio}.items():
        yield (
            f"{model} has another tokenizer, and takes {ratio:.2f} tokens of this text for each of "
            f"{first_model}'s. Its quality is compared in bits a byte. Its prefill, its decoding and its "
            f"increase in perplexity are given for {first_model}'s tokens."
        )

"""The words of a table, explained for someone who has never seen ovbench."""

import re
from collections.abc import Iterator, Sequence

from ovbench.reporting.columns import Section, distinct
from ovbench.results.fields import Row
from ovbench.results.schema import LLAMA_CPP, quantized

SPARSE = 0.3
_BITS_IN_A_NAME = re.compile(r"(?:w|int|nf|i?q|b?fp?)(\d+)", re.IGNORECASE)
_CURRENCY = "in the currency of --price"
_COLUMNS = {
    "verdict": "ok keeps the quality budget, rejected breaks it, and unclear needs more text to tell",
    "tokens/s": "how fast it writes its answers. A token is about three quarters of a word",
    "decode gain": "that speed over the baseline's. The \u00b1 or the brackets give its 95% interval",
    "prefill ms": "the milliseconds that it takes to read the prompt, before the first token",
    "prefill gain": "how many times as fast as the baseline it reads the prompt",
    "capacity": "the users that one machine serves within the latency objective (SLO)",
    "SLO": "whether the latency objective was kept. The capacity is the most users that kept it",
    "goodput": "the requests a second that kept the latency objective",
    "TTFT ms": "the time to the first token, as median / 99th percentile. A ~ marks few requests",
    "TPOT ms": "the time for each later token, as median / 99th percentile",
    "perplexity": "how badly it predicts text. The percentage is its change from {reference}'s",
    "bits a byte": "the same loss for each byte of text, which compares across tokenizers",
    "KL": "the KL divergence: how far its predictions are from {reference}'s. 0 is no difference",
    "top 1": "how often it picks the same next token as {reference}",
    "flips": "the share of a task's questions that changed between right and wrong",
    "cost of 1M": f"the cost of a million generated tokens, {_CURRENCY}",
    "cost a month": f"the cost of those machines for 730 hours, {_CURRENCY}",
}
_KERNELS = {
    "packed": "run by ovbench's own code for compressed weights (its kernel), in place of OpenVINO's",
    "sparse": "run by ovbench's own kernel, which also skips the weights that are zero",
}
_MARKED_TEXT = re.compile(r" \[\d+\]$")
_TIMED_CONTEXT = re.compile(r", context \d")

Term = tuple[str, str]


def bits_of(row: Row) -> int | None:
    """As people name a format, without the bits of its scales and of its few wider layers."""
    if not row.recipe_changes and (named := _BITS_IN_A_NAME.match(row.variant.rpartition("/")[2])):
        return int(named[1])
    limits = ((3, 2), (7, 4), (12, 8), (24, 16), (64, 32))
    return next((bits for limit, bits in limits if row.weight_bits and row.weight_bits < limit), None)


def form_of(row: Row) -> str:
    """Such as `4-bit`."""
    if not (bits := bits_of(row)):
        return "stored"
    return f"{'pruned ' if (row.sparsity or 0) >= SPARSE else 'uncompressed ' * (bits >= 16)}{bits}-bit"


def terms_of(tables: Sequence[Section], rows: Sequence[Row] = ()) -> list[Term]:
    """With `rows`, their names are explained too."""
    titles = {column.title for table in tables for column in table.columns}
    reference = next((row.reference_model for row in rows if row.reference_model), "the original model")
    of_columns = [
        (title, text.format(reference=reference)) for title, text in _COLUMNS.items() if title in titles
    ]
    return distinct([*_of_names(rows), *of_columns, *_of_marks(tables)])


def _of_marks(tables: Sequence[Section]) -> Iterator[Term]:
    scores = (column for table in tables for column in table.columns if column.title == "perplexity")
    if any(_MARKED_TEXT.search(cell) for column in scores for cell in column.cells):
        yield (
            "[1], [2]",
            "these scores are of different amounts of text, or of different texts, as the last lines say",
        )
    if any(_TIMED_CONTEXT.search(table.heading) for table in tables):
        yield (
            "context",
            "the tokens of the timed prompt. Beside it are the answer's tokens, the requests at once "
            "(batch), and the number formats of the arithmetic and of the cache (KV)",
        )


def _of_names(rows: Sequence[Row]) -> Iterator[Term]:
    for row in rows:
        runtime = ", as a GGUF file in llama.cpp" if row.engine == LLAMA_CPP else ""
        yield row.variant, f"the {form_of(row)} model{runtime}"
    yield from ((row.kernel, _KERNELS[row.kernel]) for row in rows if row.kernel in _KERNELS)
    for cache in filter(None, (quantized(row.kv_dtype) for row in rows)):
        yield f"KV {cache}", "the model's memory of the text so far is compressed too"

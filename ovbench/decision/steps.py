"""The steps of a decision, and how long each will take."""

from collections.abc import Iterator, Sequence

from ovbench.bench.request import Request
from ovbench.bench.scoring.cutting import DEFAULT_WINDOWS
from ovbench.bench.scoring.stages import LEAST_WINDOWS
from ovbench.bench.scoring.windows import DEFAULT_WINDOW
from ovbench.bench.targets.orders import Order
from ovbench.bench.timing.forecast import start_seconds
from ovbench.bench.timing.schedule import USUAL_ROUNDS
from ovbench.compression.duration import START_STEPS, build_seconds, gguf_seconds, pass_seconds
from ovbench.compression.recipe.differences import for_model
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.build import takes_imatrix
from ovbench.decision.candidates import SMALL_WEIGHTS, Candidates
from ovbench.decision.question import Question
from ovbench.models.sizes import Sizes
from ovbench.results.fields import Row, known
from ovbench.results.schema import LLAMA_CPP
from ovbench.system.pace import bytes_a_second, seconds_for

SCORING, TIMING = "Scoring the candidates", "Timing the candidates by turns"
ANSWERING, DRAFTING = "Writing the answers", "Trying drafts for the winner"
_TOKENS_FOR_DRAFTS, _STARTS_FOR_DRAFTS = 1000, 5
_PRODUCTS_A_LOGIT = 700  # For its softmax and divergence.
_STEPS_A_PACKED_BYTE = 0.05
_NARROW_BITS = 7.5  # Weights with fewer are often near the budget, and need a second stage.
_REQUESTS_OF_A_SEARCH = 100
_USUAL_ANSWER, _ANSWERING_CANDIDATES = 128, 2
_SOURCE_PASSES = 4  # For each token of a usual answer: two batches, each as long as its longest.


def builds(order: Order) -> list[Order]:
    """Its recipes go together, as they share their export."""
    every = [Order(order.target, order.recipes), Order(order.target, [], order.gguf_types)]
    return [part for part in every if part.recipes or part.gguf_types]


def title_of(build: Order, question: Question) -> str:
    names = ", ".join([*(named.name for named in build.recipes), *build.gguf_types])
    return f"Building {names}" + f" of {build.target.model}" * (len(question.orders) > 1)


def running_title(question: Question) -> str:
    return f"Running {question.orders[0].target.model} itself, to compare with"


def seconds_to_build(build: Order, building: Building) -> float:
    config = build.target.source().config
    if not (sizes := Sizes.of(config)):
        return 0
    if build.recipes:
        return build_seconds([for_model(named.recipe, config) for named in build.recipes], sizes)
    with_imatrix = any(takes_imatrix(name, building, has_text=True) for name in build.gguf_types)
    return gguf_seconds(build.gguf_types, sizes, with_imatrix=with_imatrix)


def all_steps(models: Sequence[Candidates], question: Question) -> dict[str, float]:
    """As if nothing had been measured yet."""
    request, sizes = question.request, models[0].sizes
    steps = {
        title_of(build, question): seconds_to_build(build, request.building)
        for model in models
        for build in builds(model.to_build)
    }
    tokens = _window_tokens(question) * _windows(question, sizes, is_narrow=True)
    steps[running_title(question)] = seconds_for(steps=START_STEPS) + (
        pass_seconds(sizes, tokens) if sizes else 0
    )
    runnable = [
        (row, known(model.sizes)) for model in models for row in model.staying if row.estimated_ttft_ms
    ]
    runnable += [pair for pair in runnable if (pair[0].weight_bits or 0) < 16] * len(question.further_caches)
    return steps | {
        SCORING: sum(seconds_to_score(row, sizes, question) for row, sizes in runnable),
        TIMING: _seconds_to_time([row for row, _ in runnable], request),
        **(
            {ANSWERING: _seconds_to_answer([row for row, _ in runnable], sizes, question)}
            if request.text.answers
            else {}
        ),
        **(
            {DRAFTING: _seconds_for_drafts([row for row, _ in runnable])}
            if question.tries_drafts and runnable
            else {}
        ),
    }


def _seconds_for_drafts(rows: Sequence[Row]) -> float:
    fastest = max(rows, key=lambda row: known(row.estimated_tokens_per_s))
    starts = _STARTS_FOR_DRAFTS * start_seconds(1e6 * known(fastest.estimated_disk_mb))
    return starts + _TOKENS_FOR_DRAFTS / known(fastest.estimated_tokens_per_s)


def _seconds_to_answer(rows: Sequence[Row], sizes: Sizes | None, question: Question) -> float:
    length = question.traffic.answer if question.traffic else _USUAL_ANSWER
    rates = sorted(known(row.estimated_tokens_per_s) for row in rows)[-_ANSWERING_CANDIDATES:]
    a_pass = (
        4 * sizes.token_weights / bytes_a_second() + seconds_for(products=8 * sizes.token_weights)
        if sizes
        else 0
    )
    return seconds_for(steps=START_STEPS) + length * (
        _SOURCE_PASSES * a_pass + sum(DEFAULT_WINDOWS / rate for rate in rates)
    )


def seconds_to_score(row: Row, sizes: Sizes, question: Question) -> float:
    lengths = next(iter(question.request.workloads.values())).settings
    windows = _windows(question, sizes, is_narrow=(row.weight_bits or 0) < _NARROW_BITS)
    a_token = known(row.estimated_ttft_ms) / 1000 / lengths.context[0] / lengths.batch[0]
    a_token *= sizes.token_weights / sizes.active_weights
    a_token += seconds_for(products=sizes.embedding_weights * (1 + _PRODUCTS_A_LOGIT / sizes.width))
    weight_bytes = 1e6 * known(row.estimated_disk_mb)
    packing = seconds_for(steps=_STEPS_A_PACKED_BYTE * weight_bytes) * (row.kernel != "stock")
    return start_seconds(weight_bytes) + packing + windows * _window_tokens(question) * a_token


def _window_tokens(question: Question) -> int:
    """Of a window, or of one of each kind of text."""
    if not (windows := question.windows):
        return question.request.text.window or DEFAULT_WINDOW
    shared = question.traffic.shared if question.traffic else 0
    tokens = sum(len(window.tokens) - shared for window in windows.cut.windows) + shared
    return max(1, tokens // (question.request.text.windows or DEFAULT_WINDOWS))


def _windows(question: Question, sizes: Sizes | None, *, is_narrow: bool) -> int:
    """A small model loses more in narrow weights, and so comes nearer to the budget."""
    if question.scores_in_stages and not (is_narrow and sizes and sizes.weights < SMALL_WEIGHTS):
        return LEAST_WINDOWS * (1 + is_narrow)
    return question.request.text.windows or DEFAULT_WINDOWS


def _seconds_to_time(rows: Sequence[Row], request: Request) -> float:
    ((name, workload),) = request.workloads.items()
    schedule, lengths = request.schedule, workload.settings

    def of_each(prompts: float, generations: float) -> Iterator[float]:
        for row in rows:
            generation = lengths.batch[0] * lengths.new_tokens[0] / known(row.estimated_tokens_per_s)
            work = prompts * known(row.estimated_ttft_ms) / 1000 + generations * max(
                generation, schedule.seconds
            )
            yield start_seconds(1e6 * known(row.estimated_disk_mb)) + work

    if name == "serve":
        return min(sum(of_each(_REQUESTS_OF_A_SEARCH, 0)), 1.2 * schedule.time_budget)
    # llama.cpp first tries both its kinds of attention.
    trying = max(
        (took for took, row in zip(of_each(2, 0), rows, strict=True) if row.engine == LLAMA_CPP), default=0
    )
    first, later = sum(of_each(3, 1)), sum(of_each(3 if schedule.rounds else 1, 1))
    whole = first + later * ((schedule.rounds or USUAL_ROUNDS) - 1)
    return (
        trying
        + sum(of_each(0, 0))
        + (whole if schedule.rounds else max(first, min(whole, schedule.time_budget)))
    )

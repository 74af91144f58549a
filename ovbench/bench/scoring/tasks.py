"""Runs lm-eval's tasks on a model. Its functions are called in a child process."""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.bench.scoring.local_tasks import task_config
from ovbench.bench.scoring.retrieval import RETRIEVAL, USUAL_TOKENS, retrieval_config, retrieval_documents
from ovbench.bench.scoring.settings import TaskScoring
from ovbench.bench.scoring.task_items import Item, items_of
from ovbench.engines.base import Scored
from ovbench.models.config import context_limit
from ovbench.results.readers.lm_eval import task_scores
from ovbench.results.schema import TaskScore
from ovbench.system.errors import InputError, suggest, summarize
from ovbench.system.files import hash_file, hash_json
from ovbench.system.machine import available_memory
from ovbench.system.tables import SUFFIXES
from ovbench.text.tokenizer import adds_bos, load_tokenizer

_LARGEST_CPU_BATCH = 8
_LOGIT_COPIES = 4


class TaskRun(NamedTuple):
    scores: list[TaskScore]  # Of the tasks and groups that were asked for.
    items: list[list[Item]]  # Of each score.
    everything: dict[str, Any]  # lm-eval's own results.


def check_tasks(options: TaskScoring) -> str:
    """Fetches their data, so that a problem shows before the long work. Returns a hash of their inputs."""
    manager, tasks = _find_tasks(options)
    with _explained_loading(options):
        loaded = manager.load(tasks)["tasks"] if tasks else {}
    files = [hash_file(Path(task)) for task in options.tasks if Path(task).is_file()]
    digest = hashlib.sha256(json.dumps([options.model_dump(exclude={"max_task_drop"}), files]).encode())
    for _, task in sorted(loaded.items()):
        digest.update(json.dumps(task.dump_config(), sort_keys=True, default=lambda _: None).encode())
        for document in itertools.chain(task.eval_docs, task.fewshot_docs() or ()):
            digest.update(json.dumps(document, default=str).encode())
    return digest.hexdigest()


def run_tasks(model: Scored, options: TaskScoring, trust_remote_code: bool) -> TaskRun:
    manager, tasks = _find_tasks(options)
    from lm_eval import evaluator, simple_evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    from ovbench.engines.language_model import LanguageModel, one_at_a_time

    evaluator.get_git_commit_hash = lambda: None  # Outside a repository, git would complain.
    tokenizer = _tokenizer(model.folder, options.add_bos_token, trust_remote_code)
    files = (Path(task) for task in options.tasks if Path(task).is_file())
    details, batch_size = {file.stem: f"sha256 {hash_file(file)[:8]}" for file in files}, options.batch_size
    max_length = options.max_model_len
    if RETRIEVAL in options.tasks:
        length = max_length or min(USUAL_TOKENS, context_limit(model.config) or USUAL_TOKENS)
        documents = retrieval_documents(lambda text: len(tokenizer.tokenize(text)), length)
        tasks.append(ConfigurableTask(config=retrieval_config(documents)))
        details[RETRIEVAL] = f"a text of {length} tokens, sha256 {hash_json(documents[0])[:8]}"
        batch_size = "1"  # Then its text is read once.
        max_length = max_length or context_limit(model.config)
    if (loaded := None if batch_size == "1" else model.load_for_batches()) is None:
        loaded, batch_size = LanguageModel(one_at_a_time(model.load()), model.config, model.folder), "1"
    # lm-eval limits a task's answer with max_length, which a checkpoint's own limit would override.
    loaded.generation_config.max_new_tokens = None
    harness = HFLM(
        loaded,
        backend="causal",
        tokenizer=tokenizer,
        max_length=max_length,
        add_bos_token=options.add_bos_token or None,
        batch_size=batch_size,
    )
    if batch_size == "auto" and model.case.device == "cpu":
        # lm-eval grows the batch until memory runs out, which on a CPU kills the process.
        each = _LOGIT_COPIES * 4 * harness.max_length * loaded.config.vocab_size
        harness.batch_size_per_gpu = max(1, min(_LARGEST_CPU_BATCH, available_memory() // 2 // each))
    limit = options.limit and (options.limit if options.limit < 1 else int(options.limit))
    outcome = simple_evaluate(
        harness,
        tasks=tasks,
        task_manager=manager,
        limit=limit,
        num_fewshot=options.num_fewshot,
    )
    assert outcome is not None
    settings = (
        f"limit {limit or 'none'}, at most {harness.max_length} tokens"
        + ", after BOS" * options.add_bos_token
    )
    scores = task_scores(outcome, settings, details)
    items = [items_of(outcome, score) for score in scores]
    for score, of_score in zip(scores, items, strict=True):
        score.items = "".join(str(int(item.is_right)) for item in of_score)
    return TaskRun(scores, items, json.loads(json.dumps(outcome["results"], default=str)))


def _tokenizer(folder: Path, with_bos: bool, trust_remote_code: bool) -> Any:
    """lm-eval adds BOS only to a tokenizer that it loads itself."""
    from ovbench.artifacts.llama.hf_tokenizer import LlamaCppTokenizer

    tokenizer = LlamaCppTokenizer(folder) if folder.is_file() else load_tokenizer(folder, trust_remote_code)
    if with_bos and not adds_bos(tokenizer) and tokenizer.bos_token_id is not None:
        tokenizer.add_bos_token = True
    if with_bos and not adds_bos(tokenizer):
        raise InputError(f"The tokenizer in {folder} has no BOS token to add. Leave out --add-bos-token.")
    return tokenizer


def _find_tasks(options: TaskScoring) -> tuple[Any, list[Any]]:
    try:
        import datasets
        from lm_eval.api.task import ConfigurableTask
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise InputError("--tasks needs lm-eval. In ovbench's clone, run `pip install '.[tasks]'`.") from None
    for library in ("lm_eval", "datasets"):
        logging.getLogger(library).setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    given = [task for task in options.tasks if task != RETRIEVAL]
    named = [task for task in given if Path(task).suffix.lower() not in (*SUFFIXES, ".yaml")]
    manager = TaskManager(include_defaults=bool(named))
    for name in named:
        if name not in manager.all_tasks:
            nearest = suggest(name, [*manager.all_tasks, RETRIEVAL])
            raise InputError(
                f"Unknown task '{name}'. "
                f"{nearest if len(nearest) < 200 else '`lm_eval ls tasks` lists them.'}"
            )
    return manager, [
        ConfigurableTask(config=task_config(Path(task))) if Path(task).suffix.lower() in SUFFIXES else task
        for task in given
    ]


@contextlib.contextmanager
def _explained_loading(options: TaskScoring) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The data of {', '.join(options.tasks)} cannot be loaded ({summarize(error)[:160]}). "
            "Check the connection to the Hub, or give --tasks a local JSONL file."
        ) from None

import csv
import json
import re
import tempfile

import numpy as np
import pytest
import torch
from pyarrow import parquet, table
from scipy import stats

import ovbench
from ovbench import InputError
from ovbench.bench.scoring.local_tasks import read_documents
from ovbench.bench.scoring.settings import TaskScoring
from ovbench.bench.scoring.tasks import check_tasks
from ovbench.system.child import call_in_child
from ovbench.text import overlap
from ovbench.text.corpus import load_text
from tests import tiny

WINDOWS = ("--window", 48, "--windows", 3)


def test_agreement_matches_an_independent_computation_and_gates(copy):
    from transformers import AutoTokenizer

    flags = ("--data", "scoring.txt", *WINDOWS, "--kernel", "stock", "--max-perplexity-increase", "0.01%")
    recipes = ("--recipe", "fp32,w8a8-sparse70", "--engine", "openvino,torch")
    said = tiny.cli("eval", "models/tiny", *recipes, *flags[:-2], cwd=copy.root).stderr
    dense, sparse, in_torch = ovbench.load_results(copy.root / "results")
    tokenizer = AutoTokenizer.from_pretrained(copy.checkpoint)
    windows = np.array(tokenizer(copy.scoring.read_text()).input_ids[:144]).reshape(3, 48)
    ours, theirs = (
        torch.from_numpy(logits[:, :-1]).log_softmax(-1)
        for logits in (
            tiny.openvino_logits(copy.model / "w8a8-sparse70/openvino_model.xml", windows, prompt=48),
            tiny.torch_logits(copy.checkpoint, windows),
        )
    )
    divergences = (theirs.exp() * (theirs - ours)).sum(-1).mean(-1).numpy()
    interval = stats.ttest_1samp(divergences, 0).confidence_interval()
    assert sparse["kl_divergence"] == pytest.approx(divergences.mean(), rel=2e-3)
    assert (sparse["kl_divergence_low"], sparse["kl_divergence_high"]) == pytest.approx(
        tuple(interval), rel=0.02
    )
    assert sparse["top_token_agreement"] == pytest.approx(
        (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(), abs=0.01
    )
    assert (dense["kl_divergence"], dense["top_token_agreement"]) == pytest.approx((0, 1), abs=1e-5)
    assert in_torch["perplexity"] == pytest.approx(sparse["reference_perplexity"], rel=1e-4)
    expected = tokenizer.decode(tiny.greedy_tokens(copy.checkpoint, windows[-1:, :16], 16)[0])
    assert len(re.findall(rf"fp32.* continues .* with {re.escape(repr(expected))}", said)) == 2
    assert max(map(len, tiny.cli("report", cwd=copy.root).stdout.splitlines())) <= 100

    # Without its source nothing shows that it passes, and the row says why.
    (copy.checkpoint / "config.json").rename(copy.root / "gone")
    manifest = copy.model / "w8a8/ovbench.json"
    manifest.write_text(
        json.dumps(
            json.loads(manifest.read_text())
            | {"source": {"reference": str(copy.checkpoint), "revision": None, "sha256": ""}}
        )
    )
    done = tiny.cli(
        "eval", "models/tiny/w8a8", *flags[2:], "--data", "calibration.txt", cwd=copy.root, expect=1
    )
    assert "not compared with its source" in done.stdout
    assert "100% of the scored text overlaps" in done.stderr


def answered(checkpoint, words):
    """A question to which the model, run by transformers, says a line of printable text; and that line."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained(checkpoint) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for word in words:
        prompt = tokenizer(f"Question: {word}\nAnswer:", return_tensors="pt").input_ids
        tokens = model.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
        if (line := tokenizer.decode(tokens).partition("\n")[0].strip()) and line.isprintable():
            return word, line


@pytest.mark.slow
def test_task_scores_match_lm_evals_own_command_on_either_kernel(copy):
    words = tiny.prose(5, 400).split()
    questions = [
        {"question": " ".join(words[n : n + 3]), "choices": words[n + 3 : n + 7], "answer": n % 4}
        for n in range(0, 390, 13)
    ]
    (copy.root / "quiz.jsonl").write_text("\n".join(map(json.dumps, questions)))
    asked, said = answered(copy.checkpoint, words)
    with (copy.root / "sums.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Question", "Answer"), (asked, said), ("ren", "sul")])
    (copy.root / "theirs").mkdir()
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    (copy.root / "theirs/quiz.yaml").write_text(json.dumps(task))
    flags = ("--model", "hf", "--model_args", f"pretrained={copy.checkpoint}", "--device", "cpu")
    tiny.tool("lm_eval", *flags, "--tasks", "theirs/quiz.yaml", "--output_path", "theirs", cwd=copy.root)
    their_file = next(copy.root.glob("theirs/**/results*.json"))
    expected = json.loads(their_file.read_text())["results"]["quiz"]
    read_back = json.loads(tiny.cli("report", their_file, "--format", "json", cwd=copy.root).stdout)
    assert [(row["model"], row["metric"], row["score"]) for row in read_back] == [
        ("tiny", metric, expected[f"{metric},none"]) for metric in ("acc", "acc_norm")
    ]

    flags = ("--tasks", "quiz.jsonl,sums.csv", "--batch-size", "auto", "--format", "json")
    rows = json.loads(
        tiny.cli("eval", "models/tiny", "--recipe", "fp32,w8a8-sparse70", *flags, cwd=copy.root).stdout
    )
    scores = {(row["variant"], row["kernel"], row["task"], row["metric"]): row for row in rows}
    for metric in ("acc", "acc_norm"):
        dense, sparse = (
            scores["fp32", "stock", "quiz", metric],
            scores["w8a8-sparse70", "sparse", "quiz", metric],
        )
        assert (dense["score"], dense["score_error"]) == (
            expected[f"{metric},none"],
            expected[f"{metric}_stderr,none"],
        )
        assert sparse["score_recovered"] == pytest.approx(sparse["score"] / dense["score"])
    assert scores["fp32", "stock", "sums", "exact_match,first-line"]["score"] == 0.5


def check_offline(options):
    import datasets
    from huggingface_hub import constants

    datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    datasets.config.HF_DATASETS_CACHE = constants.HF_HUB_CACHE = tempfile.gettempdir()
    check_tasks(options)


@pytest.mark.exhaustive
def test_an_unreachable_data_set_is_one_message(capfd):
    with pytest.raises(InputError, match="local JSONL"):
        call_in_child(check_offline, TaskScoring(tasks="gsm8k"))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("answer", "index"), [(1, 1), ("1", 1), ("B", 1), ("yes", 0), (2, None), ("maybe", None)]
)
def test_a_choice_is_named_by_index_letter_or_text(tmp_path, answer, index):
    (tmp_path / "q.jsonl").write_text(
        json.dumps({"question": "?", "options": ["yes", "no"], "label": answer})
    )
    if index is None:
        with pytest.raises(InputError, match="record 1: the answer"):
            read_documents(tmp_path / "q.jsonl")
    else:
        assert read_documents(tmp_path / "q.jsonl")[0]["answer"] == index


def test_every_format_gives_the_same_text_and_only_its_beginning_is_kept(tmp_path):
    documents = ['He said "no", twice;\nthen left.', "Caf\u00e9 au lait"]
    (tmp_path / "a.txt").write_text("\n\n".join(documents))
    (tmp_path / "a.jsonl").write_text(
        "\r\n\r\n".join(json.dumps({"id": 1, "Text": text}) for text in documents)
    )
    (tmp_path / "a.json").write_text(json.dumps(documents, indent=1))
    parquet.write_table(table({"content": documents}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My export"], [], ["id", "text"], *enumerate(documents), ["", ""]]
        )
    texts = [load_text(path, "scoring", kept=10) for path in tmp_path.iterdir()]
    assert {(text.sha256, text.content) for text in texts} == {(texts[0].sha256, documents[0][:10])}
    (tmp_path / "b.csv").write_text("title,story\none two,three four\n")
    with pytest.raises(InputError, match=r"title, story.*#COLUMN"):
        load_text(tmp_path / "b.csv", "scoring")
    assert load_text(f"{tmp_path}/b.csv#Story", "scoring").content == "three four"


def test_overlap_is_estimated_from_a_sketch():
    known, other = tiny.prose(1, 20_000), tiny.prose(2, 2000)
    sketched = overlap.sketch(known)
    assert overlap.share_in(sketched, other) == 0
    assert overlap.share_in(sketched, other + known[5000 : 5000 + len(other)]) == pytest.approx(0.5, abs=0.1)

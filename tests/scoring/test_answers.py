"""Answers and flipped questions, beside the source's."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import ovbench
from ovbench.bench.scoring.answers import Answer, Prompts, compared
from ovbench.bench.scoring.faults import has_sound_json, loops
from ovbench.bench.scoring.retrieval import retrieval_documents
from ovbench.reporting.answers import write_answers
from ovbench.results.rows import make_rows
from tests import chats, tiny
from tests.results.factory import record, scored

SECRET = "<script>zebra|*42*</script>"


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_answers_are_those_of_transformers_and_stand_only_in_their_file(chat_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    talks = [
        chats.chat(f"{SECRET} {tiny.prose(n, 1 + 3 * n)}", "Yes.", system=tiny.prose(9, 20)) for n in range(3)
    ]
    chats.save("own.jsonl", [{"messages": talk} for talk in talks])
    rows = ovbench.evaluate("models/m", data="own.jsonl", answers="answers.jsonl", kv_dtype="f32")
    model, tokenizer = (kind.from_pretrained("m") for kind in (AutoModelForCausalLM, AutoTokenizer))
    written = {line["prompt"]: line for line in lines_of("answers.jsonl")}
    for talk in talks:
        prompt = tokenizer.apply_chat_template(talk[:-1], add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=256, do_sample=False)[
            0, prompt.input_ids.shape[1] :
        ].tolist()
        tokens = tokens[: len(tokens) - (tokens[-1] == model.generation_config.eos_token_id)]
        said, expected = (
            written[talk[1]["content"]]["answers"],
            tokenizer.decode(tokens, skip_special_tokens=True),
        )
        assert list(said) == ["source", "fp32", "int8"] and said["source"] == said["fp32"] == expected
    same = sum(line["answers"]["int8"] == line["answers"]["source"] for line in written.values())
    assert [(row["answers"], row["same_answers"]) for row in rows] == [(3, 3), (3, same)]
    stored = [*Path("results").rglob("*"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")]
    assert not any(b"zebra" in path.read_bytes() for path in stored if path.is_file())


def test_new_faults_are_counted_marked_and_put_a_variant_out(tmp_path):
    def answer(text, has_ended=True):
        return Answer(text, list(text.encode()), has_ended)

    pairs = {
        "same": (answer("It costs nine euros."), answer("It costs nine euros.")),
        "price": (answer("It costs nine euros."), answer("It costs ten euros.")),
        "call": (answer('<call>{"a": {"b": 1}}</call>'), answer('<call>{"a": {"b": 1}</call>')),
        SECRET: (answer("Bye."), answer(f"{SECRET}\n" * 3, False)),
        "both loop": (answer("on and " * 9, False), answer("on and " * 9, False)),
    }
    counts, exchanges = compared(Prompts(list(pairs), 9), *zip(*pairs.values(), strict=True))
    answered = record("w4a8")
    answered.result.answers, answered.exchanges = counts, exchanges
    (row,) = make_rows([scored("w4a8", 9, "t", "1"), answered])
    assert (row.same_answers, row.looping_answers, row.unended_answers, row.broken_json_answers) == (
        2,
        1,
        1,
        1,
    )
    assert row.degraded
    for name in ("a.jsonl", "a.md", "a.html"):
        write_answers(tmp_path / name, [answered])
    lines = lines_of(tmp_path / "a.jsonl")
    assert [line["prompt"] for line in lines] == [SECRET, "call", "price", "same", "both loop"]
    assert lines[2]["first_difference"] == {"w4a8": 9} and lines[0]["marks"] == {
        "w4a8": ["loops", "never ends"]
    }
    page, table = (tmp_path / "a.html").read_text(), (tmp_path / "a.md").read_text()
    assert "<script" not in page and "It costs <mark>ten euros.</mark>" in page
    assert (
        "| It costs \u25b6nine euros. | It costs \u25b6ten euros. |" in table
        and r"zebra\|\*42\*&lt;/script&gt;<br>" in table
    )


@given(st.integers(0, 40), st.integers(1, 30), st.integers(1, 30))
def test_a_loop_is_three_repeats_and_24_tokens(before, period, repeats):
    tokens = [*range(100, 100 + before), *list(range(period)) * repeats, 999]
    assert loops(tokens) == (repeats >= 3 and period * repeats >= 24)


@given(
    st.dictionaries(
        st.text(max_size=4), st.recursive(st.none() | st.integers() | st.text("ab}"), st.lists), min_size=1
    ),
    st.data(),
)
def test_json_is_sound_in_prose_and_broken_when_cut(value, data):
    text = json.dumps(value)
    assert has_sound_json(f"Here [1]:\n```json\n{text}\n``` and {text}.")
    assert not has_sound_json(f"{text} and {text[: data.draw(st.integers(1, len(text) - 1))]}")
    assert not has_sound_json("No JSON here.")


@given(st.integers(120, 20_000))
def test_the_retrieval_text_fits_and_holds_each_code_once(length):
    documents = retrieval_documents(len, length)
    for document in documents:
        assert document["text"].count(document["question"]) == 1
        assert f"{document['question']} {document['answer']}." in document["text"]
        assert length - 70 < len(document["text"] + document["question"]) + 8 <= length


def right_choices(logits_of, tokenizer, questions):
    def likelihood(question, choice):
        asked = f"Question: {question}\nAnswer:"
        start, tokens = len(tokenizer.encode(asked)), np.array([tokenizer.encode(f"{asked} {choice}")])
        logs = special.log_softmax(logits_of(tokens)[0], -1)
        return sum(logs[at - 1, tokens[0, at]] for at in range(start, tokens.size))

    chosen = [
        np.argmax([likelihood(item["question"], choice) for choice in item["choices"]]) for item in questions
    ]
    return np.array(chosen) == [item["answer"] for item in questions]


def quiz():
    words = tiny.prose(5, 400).split()
    return [
        {
            "question": f"{n} " + " ".join(words[n : n + 3]),
            "choices": [f"{word[:2]}{at}" for at, word in enumerate(words[n + 3 : n + 5])],
            "answer": n % 2,
        }
        for n in range(0, 390, 9)
    ]


@pytest.mark.slow
def test_flips_are_against_the_source_and_the_file_lists_them(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    questions, folder = quiz(), Path("models/tiny/w8a8-sparse70")
    chats.save("quiz.jsonl", questions)
    model, tokenizer = tiny.scored(folder).load(), tiny.tokenizer_of(copy.checkpoint)
    theirs = right_choices(lambda tokens: tiny.torch_logits(copy.checkpoint, tokens), tokenizer, questions)
    ours = right_choices(lambda tokens: tiny.all_logits(model, tokens), tokenizer, questions)
    flags = ("--kernel", "stock", "--tasks", "quiz.jsonl", "--max-task-drop", "2%", "--format", "json")
    done = tiny.cli(
        "eval",
        folder,
        *flags,
        "--answers",
        "a.jsonl",
        "--windows",
        1,
        "--window",
        32,
        cwd=copy.root,
        expect=1,
    )
    (row,) = (row for row in json.loads(done.stdout) if row["metric"] == "acc")
    lost, won = np.mean(theirs & ~ours), np.mean(ours & ~theirs)
    assert lost + won > 0 and "its drop on quiz" in done.stderr
    assert [row[key] for key in ("flips", "flips_to_wrong", "flips_to_right", "score_drop")] == pytest.approx(
        [lost + won, lost, won, lost - won]
    )
    listed = [line for line in lines_of("a.jsonl") if line["task"] == "quiz, acc"]
    assert {line["prompt"] for line in listed} == {
        item["question"] for item, flips in zip(questions, ours != theirs, strict=True) if flips
    }
    for line in listed:
        is_lost = line["marks"]["w8a8-sparse70"] == ["right to wrong"]
        assert line["answers"]["source" if is_lost else "w8a8-sparse70"] == line["expected"]
    tiny.cli("eval", "models/tiny/fp32", *flags, cwd=copy.root)

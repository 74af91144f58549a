"""Every form of chat gives the same conversations, and none becomes plain text in silence."""

import csv
import json
import tracemalloc
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench.system.tables import read_records
from ovbench.text.chats import load_chats
from tests import tiny
from tests.chats import TIMING, chat, save, some_chats

CHATS = [chat(f"Why {n}, café?", f'It is "so".\n{n}.', system="Be brief.") for n in range(3)]
TREE = chat("Name a tree.", "The birch is one.")
CALL = {"id": "c4", "type": "function", "function": {"name": "gate", "arguments": '{"id": 4}'}}
TOOL = {"name": "gate", "description": "Opens it.", "parameters": {"type": "object", "properties": {}}}
ASKED, RESULT, SAID = "Is gate 4 open?", '{"open": true}', "Gate 4 is open."
WITH_TOOLS = {
    "openai": {
        "messages": [
            *chat(ASKED), {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c4", "content": RESULT}, {"role": "assistant", "content": SAID},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": ASKED},
            {"from": "function_call", "value": '{"name": "gate", "arguments": {"id": 4}}'},
            {"from": "observation", "value": RESULT}, {"from": "gpt", "value": SAID},
        ],
        "tools": json.dumps([TOOL]),
    },
    "anthropic": {
        "messages": [
            *chat(ASKED),
            {"role": "assistant", "content": [{"type": "tool_use", "name": "gate", "input": {"id": 4}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": RESULT}]},
            {"role": "assistant", "content": [{"type": "text", "text": SAID}]},
        ],
        "tools": [{key.replace("parameters", "input_schema"): value for key, value in TOOL.items()}],
    },
    "responses": {
        "input": [
            *chat(ASKED), {"type": "function_call", "call_id": "c", "name": "gate", "arguments": '{"id":4}'},
            {"type": "function_call_output", "call_id": "c", "output": RESULT},
        ],
        "output": [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": SAID}]}
        ],
        "tools": [{"type": "function", **TOOL}],
    },
}  # fmt: skip
# transformers marks what stands in a generation block, which is the independent answer.
TOOL_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}{{ m.role }}: "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>{% endfor %}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def renamed(messages, role="role", content="content"):
    return [{role: message["role"], content: message["content"]} for message in messages]


RECORDS = {
    "author": lambda messages: {"messages": renamed(messages, role="author")},
    "sharegpt": lambda messages: {"id": 1, "conversations": renamed(messages, "from", "value")},
    "another column": lambda messages: {"log": messages},
    "bare lists": lambda messages: messages,
    "parts": lambda messages: {
        "messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in messages]
    },
    "gemini": lambda messages: {
        "contents": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in messages]
    },
    "langfuse": lambda messages: {"id": "g", "input": messages[:-1], "output": messages[-1]},
    "wrapped": lambda messages: {"input": {"messages": messages[:-1]}, "output": messages[-1]["content"]},
    "logged": lambda messages: {
        "request": {"messages": messages[:-1]},
        "response": {"choices": [{"message": messages[-1]}]},
    },
    "preference": lambda messages: {"prompt": "a", "rejected": chat("a", "b"), "chosen": messages},
    "chosen answer": lambda messages: {
        "prompt": messages[:-1],
        "rejected": TREE[1:],
        "chosen": messages[-1:],
    },
    "chosen text": lambda messages: {
        "system": messages[0]["content"],
        "prompt": messages[1]["content"],
        "chosen": messages[2]["content"],
        "rejected": "No.",
    },
    "transcript": lambda messages: {
        "system": messages[0]["content"],
        "chosen": "\n\nHuman: {content}".format(**messages[1])
        + "\n\nAssistant: {content}".format(**messages[2]),
    },
}
FRAME = pandas.DataFrame({"messages": CHATS, "score": [1, 2, 3]})
TURNS = pandas.DataFrame(
    [{"chat_id": n, "turn": at} | m for n, turns in enumerate(CHATS) for at, m in enumerate(turns)]
)
TABLES = {
    "default.csv": FRAME.to_csv,
    "default.json": FRAME.to_json,
    **{
        f"{way}.json": lambda path, way=way: FRAME.to_json(path, orient=way)
        for way in ("index", "split", "table")
    },
    "indented.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "a.parquet": FRAME.to_parquet,
    "from-parquet.csv": lambda path: (FRAME.to_parquet(path), pandas.read_parquet(path).to_csv(path)),
    "turns.csv": TURNS.to_csv,
    "shuffled-turns.csv": TURNS.sort_values("turn", ascending=False, kind="stable").to_csv,
    "turns-without-ids.tsv": lambda path: TURNS[["role", "content"]].to_csv(path, sep="\t"),
    "chats.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "mixed.jsonl": lambda path: save(path, [{"messages": CHATS[0]}, *map(RECORDS["sharegpt"], CHATS[1:])]),
}


def read(path):
    return load_chats(path, "auto", "chats", 10**6)


@pytest.mark.parametrize("form", [*RECORDS, *TABLES])
def test_a_form_gives_the_clean_files_chats(tmp_path, form):
    path = tmp_path / (form if form in TABLES else "a.jsonl")
    TABLES[form](path) if form in TABLES else save(path, map(RECORDS[form], CHATS))
    clean = read(save(tmp_path / "clean.jsonl", [{"messages": messages} for messages in CHATS]))
    assert (read(path).conversations, read(path).sha256, read(path).notes) == (
        clean.conversations,
        clean.sha256,
        (),
    )


def test_records_that_are_left_out_are_counted_with_their_cause(chat_model):
    cells = ["", "[]", *map(json.dumps, [*some_chats(4), TREE[:1]]), json.dumps(TREE)[:-9]]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "messages"), *enumerate(cells)])
    save("a.jsonl", [{"messages": messages} for messages in some_chats(4)])
    row, clean = (
        ovbench.evaluate("models/m/fp32", data=name, reference=False)[0] for name in ("a.csv", "a.jsonl")
    )
    assert (row["chat"], row["perplexity"]) == (True, clean["perplexity"])
    assert "3 records of a.csv were left out, with no answer (the first is record 2)" in row["notes"]
    assert (
        "1 record of a.csv was left out, with no messages that can be read (the first is record 9)"
        in row["notes"]
    )
    for records in ([{"messages": TREE[:1]}], [{"messages": [{"who": "me", "said": "Hello"}]}]):
        with pytest.raises(ovbench.InputError, match=r"needs conversations with answers.*--chat off"):
            ovbench.evaluate("models/m/fp32", data=save("b.jsonl", records))


def test_articles_with_an_author_are_plain_text(tmp_path):
    assert read(save(tmp_path / "a.jsonl", [{"author": "Anonymous", "text": "[1] An article."}])) is None


@pytest.mark.parametrize("form", WITH_TOOLS)
def test_calls_are_scored_as_the_template_writes_them_and_results_are_not(chat_model, form):
    import torch
    from transformers import AutoModelForCausalLM

    given = {"data": save("a.jsonl", [WITH_TOOLS[form]]), "reference": False}
    (row,) = ovbench.evaluate("models/m/fp32", **given)
    assert row["scored_tokens"] == 57 and "stand in the answers as JSON" in row["notes"]
    Path("models/m/fp32/chat_template.jinja").write_text(TOOL_TEMPLATE)
    (row,) = ovbench.evaluate("models/m/fp32", **given)
    record = json.loads(json.dumps(WITH_TOOLS["openai"]).replace(json.dumps('{"id": 4}'), '{"id": 4}'))
    encoded = tiny.tokenizer_of("models/m/fp32").apply_chat_template(
        record["messages"], tools=record["tools"], return_assistant_tokens_mask=True
    )
    tokens, marks = (torch.tensor([encoded[key]]) for key in ("input_ids", "assistant_masks"))
    loss = AutoModelForCausalLM.from_pretrained("m")(tokens, labels=tokens.masked_fill(marks == 0, -100)).loss
    assert (row["scored_tokens"], row["notes"]) == (marks.sum(), None)
    assert row["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_chats_whose_only_answers_are_calls_are_chats(chat_model):
    save("a.jsonl", [{"messages": WITH_TOOLS["openai"]["messages"][:2]}])
    (row,) = ovbench.evaluate("models/m/fp32", data="a.jsonl", window=96, reference=False)
    assert (row["chat"], row["scored_tokens"]) == (True, 41)
    with pytest.raises(ovbench.InputError, match=r"only tool calls.* Give more, or --window 76\."):
        ovbench.evaluate("models/m/fp32", data="a.jsonl", window=16, reference=False)


@pytest.mark.parametrize(
    ("record", "prompt_tokens"),
    [
        (
            {
                "custom_id": "a1",
                "method": "POST",
                "body": {"model": "m", "messages": TREE[:1], "max_tokens": 8},
            },
            31,
        ),
        ({"body": {"model": "m", "prompt": "Name a tree."}}, 31),
        (RECORDS["parts"](TREE), 31),
        ({"instruction": "When?", "context": "At nine.", "response": "Nine.", "category": "qa"}, 34),
    ],
)
def test_a_prompt_is_what_the_record_asks(chat_model, record, prompt_tokens):
    given = {"workload": "serve", "users": 1, "requests": 1, "new_tokens": 2, "seconds": 0}
    (row,) = ovbench.run("models/m/fp32", prompts=save("a.jsonl", [record]), **given)
    assert row["prompt_tokens"] == prompt_tokens


def test_the_window_follows_the_chats_and_data_is_checked_before_any_build(chat_model):
    save("long.jsonl", [{"messages": chat("Why?", f"So {n}.", system="Be kind. " * 66)} for n in range(3)])
    (row,) = ovbench.evaluate("models/m/fp32", data="long.jsonl")
    assert (row["window"], row["scored_tokens"], row["notes"]) == (1024, 18, None)
    with pytest.raises(ovbench.InputError, match="has 0 with an answer in its first 512"):
        ovbench.recommend("m", recipe="fp16", data="long.jsonl", window=512, **TIMING)
    assert not Path("models/m/fp16").exists()


def test_chats_that_were_calibrated_on_stay_out_when_their_file_grows(chat_model):
    small = {"calibration.samples": 2, "calibration.length": 64, "quantize.max_activation_error": 0.2}
    ovbench.compress("m", "w8a8", calibration="chats.jsonl", set=small)
    save("chats.jsonl", [{"messages": messages} for messages in some_chats(60)])
    (row,) = ovbench.evaluate("models/m/w8a8", data="chats.jsonl", reference=False)
    assert row["text"] == "chats.jsonl:held-out-chats"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(
    st.lists(VALUES, min_size=2, max_size=5), st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40)
)
def test_json_is_read_alike_wherever_its_pieces_end(tmp_path_factory, values, indent, is_array, piece):
    records, path = [{"text": value} for value in values], tmp_path_factory.getbasetemp() / "pieces.json"
    parts = [records] if is_array else records
    path.write_text("\n".join(json.dumps(part, indent=indent) for part in parts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ovbench.system.json_records._PIECE", piece)
        patch.setattr("ovbench.system.files._CHUNK_BYTES", piece)
        assert [record for _, record in read_records(path, "text".__eq__)] == records


def test_a_json_array_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 400}] * 10_000))
    tracemalloc.start()
    count = sum(1 for _ in read_records(path, "text".__eq__))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000 and peak < path.stat().st_size / 5

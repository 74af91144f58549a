import csv
import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import ovbench
from ovbench.artifacts.manifest import read_manifest
from ovbench.results.statistics import mean_interval
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.chats import load_chats
from ovbench.text.conversations import Conversation
from ovbench.text.messages import Turn
from tests import tiny

# transformers marks what stands in a generation block, which is the independent answer.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|endoftext|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|endoftext|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
QUESTION, ANSWER = "Why, café?", 'It is "so".\nTruly.'
MESSAGES = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


def some_chats(count):
    return [
        [
            {"role": role, "content": tiny.prose(100 * seed + turn, 2 + (seed + turn) % 7)}
            for turn, role in enumerate(["user", "assistant"] * (1 + seed % 2))
        ]
        for seed in range(count)
    ]


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def chatty(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    for folder in (copy.checkpoint, *copy.model.glob("[!.]*")):
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    save(copy.root / "chats.jsonl", [{"messages": messages} for messages in some_chats(40)])
    return copy


def test_the_score_is_transformers_loss_on_the_assistants_tokens(chatty):
    plain, rounded = ovbench.evaluate(
        "models/tiny", recipe="fp32,w8a8", data="chats.jsonl", window=48, windows=36
    )
    tokenizer, model = (kind.from_pretrained("Tiny") for kind in (AutoTokenizer, AutoModelForCausalLM))
    losses, counts = [], []
    for messages in some_chats(36):
        encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        tokens, marks = (torch.tensor([encoded[key][:48]]) for key in ("input_ids", "assistant_masks"))
        with torch.no_grad():
            losses.append(model(tokens, labels=tokens.masked_fill(marks == 0, -100)).loss.item())
        counts.append(marks.sum().item())
    assert plain["perplexity"] == pytest.approx(math.exp(np.average(losses, weights=counts)), rel=1e-4)
    assert (plain["scored_tokens"], plain["windows"], plain["chat"]) == (sum(counts), 36, True)
    assert plain["kl_divergence"] < 1e-6 < rounded["kl_divergence"]
    assert "chats were cut at 48 tokens" in plain["notes"]
    paired, alone = (
        (rounded[f"{key}_high"] + one) / (rounded[f"{key}_low"] + one)
        for key, one in (("perplexity_increase", 1), ("perplexity", 0))
    )
    assert 1 < paired < 1 + (alone - 1) / 3


def test_one_file_is_split_between_calibration_and_scoring(chatty, capfd):
    (folder,) = chatty.compress("w8a8", calibration="chats.jsonl", out="shared", name="own")
    assert "held out for scoring" in capfd.readouterr().err
    calibrated, held = (
        load_chats("chats.jsonl", "auto", part, 10**6) for part in ("calibration-chats", "held-out-chats")
    )
    assert read_manifest(folder).calibration.sha256 == calibrated.sha256
    assert len({*calibrated.conversations, *held.conversations}) == 40 > len(calibrated.conversations) > 20
    (row,) = ovbench.evaluate(folder, data="chats.jsonl", window=128, reference=False)
    assert (row["text_sha256"], row["windows"]) == (held.sha256, len(held.conversations))
    assert "only its held-out chats" in row["notes"] and "overlaps" not in row["notes"]
    with pytest.raises(ovbench.InputError, match="calibrated on other text"):
        ovbench.evaluate(
            folder.parent, recipe="own", calibration="chats.jsonl", chat="off", data="scoring.txt"
        )


def test_without_a_template_or_roles_nothing_is_assumed_in_silence(copy, tmp_path):
    chats = save(tmp_path / "chats.jsonl", [{"messages": messages} for messages in some_chats(9)])
    given = {"window": 32, "windows": 2, "reference": False, "results": tmp_path}
    (row,) = ovbench.evaluate(copy.model / "fp32", data=chats, **given)
    assert (row["chat"], row["scored_tokens"], "as plain text" in row["notes"]) == (False, 62, True)
    for data, message in ((chats, "has no chat template"), (copy.scoring, "needs conversations")):
        with pytest.raises(ovbench.InputError, match=message):
            ovbench.evaluate(copy.model / "fp32", data=data, chat="ON", **given)


@pytest.mark.parametrize(
    ("record", "has_roles"),
    [
        ({"id": "a", "Messages": MESSAGES}, True),
        (
            {
                "messages": [
                    message | {"content": [{"type": "text", "text": message["content"]}]}
                    for message in MESSAGES
                ]
            },
            True,
        ),
        ({"conversations": [{"from": "Human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]}, True),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, True),
        ({"prompt": QUESTION, "response": ANSWER.replace("\n", "\r\n")}, False),
        ({"instruction": QUESTION, "input": "", "output": ANSWER}, False),
    ],
)
def test_every_layout_gives_the_same_conversation(tmp_path, record, has_roles):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    for path in (save(tmp_path / "a.jsonl", [record]), tmp_path / "a.csv"):
        read = load_chats(path, "on", "chats", 1000)
        assert read.conversations == (Conversation((Turn("user", QUESTION), Turn("assistant", ANSWER))),)
        assert (load_chats(path, "auto", "chats", 1000), load_chats(path, "off", "chats", 1000)) == (
            read if has_roles else None,
            None,
        )


def test_a_role_that_is_not_known_is_named(tmp_path):
    records = [{"messages": MESSAGES}, {"messages": [{"role": "narrator", "content": "a"}]}]
    with pytest.raises(ovbench.InputError, match="record 2: the role 'narrator'"):
        load_chats(save(tmp_path / "a.jsonl", records), "auto", "chats", 9)


def test_an_answer_is_found_where_the_template_drops_its_reasoning_or_the_question_holds_it(built):
    tokenizer = AutoTokenizer.from_pretrained(built.checkpoint)
    tokenizer.chat_template = TEMPLATE.replace("m.content | trim", "m.content.split('</think>')[-1] | trim")
    turns = [
        ("user", "say assistant"),
        ("assistant", "<think>hm</think> assistant"),
        ("user", "ka"),
        ("assistant", "ka"),
    ]
    conversation = Conversation(tuple(Turn(*turn) for turn in turns), record=7)
    tokens, marks = ChatFormat(tokenizer).marked_tokens(conversation)
    assert tokenizer.decode(tokens[marks]) == "assistant<|endoftext|>ka<|endoftext|>"
    assert tokenizer.decode(tokens[~marks]).count("assistant:\n") == 2
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ovbench.InputError, match=r"refuses record 7 \(Roles must alternate"):
        ChatFormat(tokenizer).marked_tokens(conversation)


def test_the_interval_of_a_weighted_mean_covers_the_truth():
    random = np.random.default_rng(0)
    values = random.normal(size=9)
    assert mean_interval(values, [3] * 9) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    bounds = [
        mean_interval(random.normal(size=30).tolist(), random.integers(5, 500, 30).tolist())
        for _ in range(400)
    ]
    assert 0.9 < np.mean([low < 0 < high for low, high in bounds]) < 0.98


def test_typed_spaces_are_no_content_and_a_message_without_content_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, response\nWhy?, "So, so."\n')
    assert load_chats(tmp_path / "a.csv", "on", "chats", 99).content == "So, so."
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user"}, MESSAGES[1]]}))
    with pytest.raises(ovbench.InputError, match="record 1: a message of the user has no content"):
        load_chats(tmp_path / "a.jsonl", "auto", "chats", 99)

"""Long windows and shared openings go through the cache, and give what transformers gives without one."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ovbench
from ovbench.engines.decoding import PIECE_TOKENS, CachedModel
from ovbench.engines.torch.scored import SourceModel, TorchModel
from ovbench.models.source import resolve_source
from ovbench.models.streamed import StreamedModel
from ovbench.results.schema import Case
from ovbench.text.openings import LEAST_SHARED, by_opening, without_repeats
from tests import chats, tiny

SYSTEM = tiny.prose(9, 110)


def divergences(ours, theirs):
    ours, theirs = (torch.from_numpy(side).double().log_softmax(-1) for side in (ours, theirs))
    return (theirs.exp() * (theirs - ours)).sum(-1).numpy()


@pytest.mark.parametrize("kind", ["paged", "stateful", "torch", "source"])
def test_pieces_and_a_kept_beginning_give_the_logits_of_one_pass(chat_model, monkeypatch, kind):
    if kind == "stateful":
        monkeypatch.setattr("ovbench.artifacts.graph_set.GraphSet.is_paged", False)
    case = Case(model="m", variant="fp32", engine="torch", inference_precision="f32")
    in_torch = {"torch": TorchModel, "source": SourceModel}.get(kind)
    scored = (
        in_torch(case, resolve_source("m"), False)
        if in_torch
        else tiny.scored(Path("models/m/fp32"), kv_dtype="f32")
    )
    model, fed = scored.load(), []
    feed = model._decoder.feed
    monkeypatch.setattr(
        model._decoder,
        "feed",
        lambda tokens, wanted: fed.append((len(tokens), wanted)) or feed(tokens, wanted),
    )
    first, second = np.random.default_rng(0).integers(257, size=(2, 1200))
    second[:601] = first[:601]
    for tokens, start in ((first, 0), (second[:900], 700)):
        found = np.concatenate([piece.copy() for _, piece in model.logits(tokens, start)])
        assert tiny.relative_error(found, tiny.torch_logits(Path("m"), tokens[None])[0, start:]) < 1e-4
    assert fed == [(PIECE_TOKENS, PIECE_TOKENS), (PIECE_TOKENS, PIECE_TOKENS), (176, 176), (299, 200)]


def test_with_long_rope_a_long_sequence_begins_with_a_long_pass():
    class Recorder:
        precision, takes_pieces = "f32", True

        def rewind(self, kept, length):
            return kept

        def feed(self, tokens, wanted):
            fed.append(len(tokens))
            return np.zeros((wanted, 1))

    rope = {"rope_scaling": {"long_factor": []}, "original_max_position_embeddings": 1000}
    model, fed = CachedModel(Recorder(), rope), []
    for length in (900, 1600, 1601, 950):
        model.last_logits(np.arange(length))
    assert fed == [512, 388, 1001, 512, 87, 1, 512, 438]


def test_the_divergence_by_position_is_that_of_the_deployed_cache(chat_model):
    scoring = {"data": "text.txt", "window": 700, "windows": 2}
    rows = ovbench.evaluate("models/m/int8", kv_dtype="f32,u8", **scoring)
    tokens = np.array(tiny.tokenizer_of(Path("m")).encode(Path("text.txt").read_text())[:1400]).reshape(
        2, 700
    )
    ours = tiny.openvino_logits(Path("models/m/int8/openvino_model.xml"), tokens, prompt=700)
    expected, ends = divergences(ours, tiny.torch_logits(Path("m"), tokens)), [1, 32, 64, 128, 256, 512, 700]
    assert [row["kv_dtype"] for row in rows] == ["f32", "u8"]
    assert [part["up_to"] for part in rows[0]["kl_by_position"]] == ends[1:]
    assert [part["kl_divergence"] for part in rows[0]["kl_by_position"]] == pytest.approx(
        [expected[:, start - 1 : end - 1].mean() for start, end in itertools.pairwise(ends)],
        rel=0.03,
    )
    exact, rounded = ovbench.evaluate("models/m/fp32", kv_dtype="f32,u8", **scoring)
    assert rounded["kl_divergence"] > 10 * exact["kl_divergence"]
    assert "by position" in tiny.cli("report", cwd=chat_model).stdout


def test_chats_with_a_long_system_prompt_are_scored_whole_and_as_transformers_scores_them(chat_model):
    talks = [
        chats.chat(*(tiny.prose(10 * seed + at, 3) for at in range(4)), system=SYSTEM) for seed in range(80)
    ]
    talks.append(chats.chat(tiny.prose(7, 150), "The end.", system=SYSTEM))
    chats.save("support.jsonl", [{"messages": talk} for talk in talks])
    (row,) = ovbench.evaluate("models/m/fp32", data="support.jsonl")
    losses, lengths = [], []
    for talk in [talks[-1], *talks[: row["windows"] - 1]]:
        text, marks = "", []
        for turn in talk:
            head, is_answer = f"{turn['role']}: ", turn["role"] == "assistant"
            text += f"{head}{turn['content']}<|end|>\n"
            marks += [False] * len(head) + [is_answer] * (len(turn["content"].encode()) + 1) + [False]
        tokens = np.array(tiny.tokenizer_of(Path("m")).encode(text))
        logs = torch.from_numpy(tiny.torch_logits(Path("m"), tokens[None])[0]).log_softmax(-1).numpy()
        losses += [-logs[at - 1, tokens[at]] for at in np.flatnonzero(marks)]
        lengths.append(len(tokens) - 1)
    assert row["scored_tokens"] == len(losses) and row["windows"] > 40  # The system prompt counts once.
    assert [row["perplexity"], row["reference_perplexity"]] == pytest.approx(
        [np.exp(np.mean(losses))] * 2, rel=1e-3
    )
    assert row["kl_by_position"][-1]["up_to"] == max(lengths)


def test_the_source_runs_a_shared_opening_once(chat_model):
    streamed, sizes = StreamedModel(resolve_source("m"), False, keeps_blocks=False), []
    streamed.model.embedding.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel()))
    rows = [np.r_[np.arange(200), np.full(10, seed)] for seed in range(5)]
    for index, first, inputs in streamed.head_inputs(rows, by_opening(rows)):
        expected = tiny.torch_logits(Path("m"), rows[index][None])[0, first:]
        assert tiny.relative_error(inputs @ streamed.model.head.matrix.numpy().T, expected) < 1e-4
    assert sizes == [200, 50]
    assert all(slot.values is None for slot in streamed.model.block_slots)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 80), st.integers(0, 9)), min_size=1, max_size=9))
def test_every_row_is_in_one_group_and_begins_with_its_opening(shapes):
    rows = [np.r_[np.full(length, kind), tail] for kind, length, tail in shapes]
    groups = by_opening(rows)
    assert sorted(index for _, members in groups for index in members) == list(range(len(rows)))
    for shared, members in groups:
        assert shared == 0 or shared >= LEAST_SHARED
        assert all(
            len(rows[at]) >= shared and (rows[at][:shared] == rows[members[0]][:shared]).all()
            for at in members
        )


@given(st.integers(3, 30), st.integers(40, 700), st.integers(5, 90))
def test_a_system_prompt_is_at_most_a_quarter_of_the_calibration(count, system, own):
    """Each chat begins with something of its own, such as a date."""
    talks = np.arange(count * own).reshape(count, own) + 1000
    kept = without_repeats(np.concatenate([np.r_[talk[:1], np.arange(system), talk[1:]] for talk in talks]))
    assert np.array_equal(kept[kept >= 1000], talks.ravel())
    assert np.array_equal(kept[kept < 1000], np.arange(min(system, talks.size // 3)))

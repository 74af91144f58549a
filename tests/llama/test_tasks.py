import shutil
from pathlib import Path

import pytest

import ovbench
from tests import chats, tiny
from tests.scoring.test_answers import quiz
from tests.scoring.test_scores import answered

pytestmark = pytest.mark.llama


def test_tasks_score_a_gguf_file_as_they_do_its_source(both):
    chats.save("quiz.jsonl", quiz())
    asked, said = answered(Path("Wide"), tiny.prose(5, 400).split())
    chats.save("said.jsonl", [{"question": asked, "answer": said}, {"question": "ren", "answer": "sul"}])
    shutil.copy("models/wide/gguf/F32/wide-F32.gguf", "foreign.gguf")
    tasks = {"tasks": "quiz.jsonl,said.jsonl,retrieval", "batch_size": 4}
    rows = ovbench.evaluate("models/wide", gguf="F32", **tasks) + ovbench.evaluate("foreign.gguf", **tasks)
    scores = [[(row["task"], row["metric"], row["score"]) for row in rows[at : at + 4]] for at in (0, 4, 8)]
    assert scores[0] == scores[1] == scores[2] and ("said", "exact_match,first-line", 0.5) in scores[0]
    assert [(row["engine"], row["flips"]) for row in rows[4:8]] == [("llama.cpp", 0)] * 4

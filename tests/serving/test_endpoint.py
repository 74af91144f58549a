import json
import subprocess
from pathlib import Path

import pytest

import ovbench
from tests import tiny
from tests.results.factory import rendered
from tests.serving.mock_endpoint import FIRST_SECONDS, mock_endpoint

QUICK = {"users": 2, "context": 40, "new_tokens": 6, "requests": 8}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored():
    return "".join(path.read_text() for path in Path("results").rglob("*") if path.is_file())


def write_chats():
    turns = [
        ("system", "be brief"),
        ("user", "a secret question"),
        ("assistant", "one two"),
        ("user", "and"),
        ("assistant", "x y z"),
    ]
    Path("chats.jsonl").write_text(
        json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    )


def test_our_server_gives_a_row_and_a_script_that_runs(server):
    (row,) = ovbench.run(server.url, **QUICK)
    assert (row["engine"], row["model"], row["status"], row["requests"]) == ("endpoint", "bot", "ok", 8)
    assert (row["output_tokens"], row["failed_requests"], row["short_requests"], row["peak_rss_mb"]) == (
        6,
        0,
        0,
        None,
    )
    assert 20 < row["prompt_tokens"] < 80 and "cannot see" in row["machine"] and not row["warnings"]
    printed = json.loads(subprocess.run([row["script"]], capture_output=True, check=True).stdout)
    assert (printed["requests"], printed["output_tokens"]) == (8, 6)


def test_two_urls_take_turns_and_their_tokens_come_from_usage(monkeypatch):
    monkeypatch.setenv("OVBENCH_API_KEY", "s3cret")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    with mock_endpoint() as (one, first), mock_endpoint(models=["other"]) as (two, second):
        rows = ovbench.run([two, one], **QUICK)
    assert [f"http://{row['variant']}/v1" for row in rows] == [two, one] and rows[1]["baseline"] == rows[0][
        "variant"
    ]
    for row in rows:
        assert (row["prompt_tokens"], row["output_tokens"], row["requests"], row["paired"]) == (
            40,
            6,
            8,
            True,
        )
        assert row["ttft_ms"] >= 1000 * FIRST_SECONDS  # The empty chunk came at once.
        assert row["tokens_per_s"] == pytest.approx(6 * row["requests_per_s"]) and row["speedup_low"]
    assert not any(ours["began"] < theirs["began"] < ours["ended"] for ours in first for theirs in second)
    assert len({request["prompt"] for request in first}) == len(first) and first[0]["key"] == "Bearer s3cret"
    assert "s3cret" not in stored() and rendered("table", rows).count("tokens/s") == 1


def test_without_usage_it_needs_a_tokenizer(built):
    with mock_endpoint(usage=False) as (url, _):
        (row,) = ovbench.run(url, **QUICK)
        assert row["status"] == "failed" and "--tokenizer" in row["reason"]
        (row,) = ovbench.run(url, tokenizer=built.checkpoint, **QUICK)
    assert row["output_tokens"] == len(tiny.tokenizer_of(built.checkpoint)(" ka" * 6).input_ids)


def test_faults_are_counted_by_name_and_nothing_of_the_chats_is_stored():
    write_chats()
    faults = [429, 500, "short", "hang", "cut", None]

    def fault(body, number):
        return 400 if "ignore_eos" in body else faults[number % 6] if number else None

    with mock_endpoint(fault) as (url, seen):
        (row,) = ovbench.run(
            url, users=1, requests=6, prompts="chats.jsonl", request_timeout=0.5, slo="ttft=9s"
        )
    assert (row["requests"], row["failed_requests"], row["short_requests"], row["slo_met"]) == (
        6,
        4,
        1,
        False,
    )
    for words in (
        "1: The server answered 429",
        "500",
        "timed out",
        "no whole stream",
        "1 of 6 answers were short",
    ):
        assert words in row["notes"]
    assert seen[-1]["min_tokens"] == seen[-1]["max_tokens"] == 3 and "secret" not in stored()


def test_a_redirect_is_not_followed(monkeypatch):
    monkeypatch.setenv("OVBENCH_API_KEY", "s3cret")
    with (
        mock_endpoint() as (other, seen),
        mock_endpoint(lambda *_: (307, f"{other}/completions")) as (url, _),
    ):
        (row,) = ovbench.run(url, **QUICK)
    assert "not followed" in row["reason"] and not seen
    with mock_endpoint(lambda *_: 401) as (url, _):
        (row,) = ovbench.run(url, **QUICK)
    assert "OVBENCH_API_KEY" in row["reason"] and "s3cret" not in stored()


def test_people_go_on_from_the_servers_own_answers():
    write_chats()
    with mock_endpoint() as (url, seen):
        (row,) = ovbench.run(url, users=3, think_time="30s", prompts="chats.jsonl", requests=12)
    chats = [[message["content"] for message in request["messages"]] for request in seen[-12:]]
    assert {chat[0] for chat in chats} == {"be brief"} and [" ka ka ka", "and"] in [
        chat[2:] for chat in chats
    ]
    assert (
        len({tuple(chat) for chat in chats}) == 12 and row["think_time"] == 30 and row["requests_per_s"] < 1
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run {url}", "--served-model"),
        ("run {url} --served-model a --workload generate", "only --workload serve"),
        ("run {url} --served-model a --eval", "cannot be scored"),
        ("run {url} --served-model a --cache-size 1", "Set it there"),
        ("run {url}?key=1", "OVBENCH_API_KEY"),
        ("run ftp://127.0.0.1/v1", "http://"),
        ("run tiny-llama --tokenizer x", "Give its URL"),
        ("recommend {url}", "ovbench run"),
    ],
)
def test_what_a_url_cannot_do_is_refused_at_once(tmp_path, arguments, words):
    with mock_endpoint(models=["a", "b"]) as (url, seen):
        assert (
            words in tiny.cli(*arguments.format(url=url).split(), cwd=tmp_path, expect=2).stderr and not seen
        )

"""An export's server, through the real `openai` client."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest

from tests import tiny

HELLO = [{"role": "user", "content": "kato mi"}]
ENDLESS = {"prompt": "kato", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": COLOUR}} for name in ("paint", "erase")
]


def until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def chat(server, **fields):
    return server.client().chat.completions.create(
        **{"model": "bot", "messages": HELLO, "max_tokens": 12} | fields
    )


def test_a_chat_gets_transformers_answer_whole_or_streamed(server, exported):
    tokenizer = tiny.tokenizer_of(exported / "m")
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    (tokens,) = tiny.greedy_tokens(exported / "m", np.array([prompt]), 12)
    assert [model.id for model in server.client().models.list()] == ["bot"]
    whole = chat(server, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        tokenizer.decode(tokens),
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)
    *chunks, last = chat(server, temperature=0, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == tokenizer.decode(tokens)
    assert (last.usage, last.choices, chunks[-1].choices[0].finish_reason) == (whole.usage, [], "length")
    by_ids = server.client().completions.create(model="bot", prompt=prompt, max_tokens=12, temperature=0)
    assert by_ids.choices[0].text == tokenizer.decode(tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_where_it_begins(server, stream):
    text = chat(server, temperature=0, max_tokens=40).choices[0].message.content
    stop = text[len(text) // 2 :][:5]
    reply = chat(server, temperature=0, max_tokens=40, stop=["never said", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    said = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    assert (said, choices[-1].finish_reason) == (text[: text.index(stop)], "stop")


def test_a_seed_repeats_a_sample_and_the_settings_shape_it(server):
    def said(**fields):
        return (
            chat(server, messages=[{"role": "user", "content": tiny.prose(5, 40)}], **fields)
            .choices[0]
            .message.content
        )

    assert said(seed=1) == said(seed=1) != said(seed=2)
    assert said() != said()
    assert said(top_p=1e-6) == said(extra_body={"top_k": 1}) == said(temperature=0) != said(seed=1)


def test_an_answer_keeps_its_schema_and_a_bad_schema_harms_nobody(server):
    def answer(schema):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return chat(server, response_format=form, max_tokens=2000, seed=0).choices[0]

    for schema in ({"type": "nope"}, {"type": "integer", "multipleOf": 3}):
        with pytest.raises(openai.BadRequestError, match=r"nope|multipleOf"):
            answer(schema)
    choice = answer(COLOUR)
    assert choice.finish_reason == "stop" and json.loads(choice.message.content)["colour"] in ("red", "blue")


def test_a_tool_is_called_and_its_result_goes_back(server):
    asked = {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "erase"}},
        "max_tokens": 2000,
        "seed": 0,
    }
    (choice,) = (first := chat(server, **asked)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "erase")
    assert json.loads(call.function.arguments)["colour"] in ("red", "blue")
    deltas = [chunk.choices[0].delta for chunk in chat(server, **asked, stream=True)]
    assert not any(delta.content for delta in deltas)
    assert [part.function.arguments for delta in deltas for part in delta.tool_calls or ()] == [
        call.function.arguments
    ]
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    later = chat(server, messages=[*HELLO, choice.message.model_dump(), result], tools=TOOLS)
    assert later.usage.prompt_tokens > first.usage.prompt_tokens + 20


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"n": 2}, 400, "n"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias"),
        ({"made_up": 0}, 400, "made_up"),
        ({"temperature": 3}, 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            400,
            "messages.0.content.0",
        ),
        ({"max_tokens": 5000}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a b " * 100_000}]}, 400, "messages"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 400, "chat_template_kwargs"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "response_format"),
        ({"model": "gpt-5"}, 404, "model"),
        ({"user": "a" * 5_000_000}, 413, ""),
    ],
)
def test_what_it_cannot_honour_is_refused_in_openais_form(server, fields, status, param):
    response = httpx.post(f"{server.url}/chat/completions", json={"messages": HELLO} | fields)
    error = response.json()["error"]
    assert response.status_code == status and (error["param"] or "").startswith(param) and error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": [-1]}', b'{"prompt": ""}', b"[" * 9999]
)
def test_a_body_that_is_no_request_is_refused(server, body):
    response = httpx.post(f"{server.url}/completions", content=body)
    assert response.status_code == 400 and response.json()["error"]["type"] == "invalid_request_error"


def test_a_full_queue_is_429_until_a_client_leaves(server):
    left = server.metric('requests_total{status="499"}')
    streams = [
        server.client().completions.create(model="bot", prompt="kato", stream=True, extra_body=ENDLESS)
        for _ in range(4)
    ]
    with pytest.raises(openai.RateLimitError):
        chat(server)
    for stream in streams:
        stream.close()
    with pytest.raises(httpx.ReadTimeout):
        until(lambda: not server.metric("requests_in_flight"))
        httpx.post(f"{server.url}/completions", json=ENDLESS, timeout=httpx.Timeout(5, read=0.1))
    until(lambda: server.metric('requests_total{status="499"}') == left + 5)
    assert chat(server).choices and server.metric("requests_in_flight") == 0
    assert "kato" not in server.log.read_text()


def test_a_page_under_another_name_gets_nothing(server):
    assert httpx.get(f"{server.url}/models", headers={"Host": "example.org"}).status_code == 403


def test_other_addresses_need_a_key_and_other_folders_an_export(exported):
    refused = tiny.cli("serve", exported / "bot", "--host", "0.0.0.0", cwd=exported, expect=2, env={})
    assert "OVBENCH_API_KEY" in refused.stderr
    assert "ovbench export" in tiny.cli("serve", exported / "models/m/fp32", cwd=exported, expect=2).stderr


@pytest.mark.slow
def test_the_export_serves_alone_with_its_key_and_ends_gracefully(exported, start_server, tmp_path):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", python, "-r", exported / "bot/requirements.txt"], check=True
    )
    assert not [
        path for name in ("torch", "ovbench") for path in tmp_path.glob(f"env/lib/*/site-packages/{name}*")
    ]
    with start_server(
        python, exported / "bot/serve.py", env={"OVBENCH_API_KEY": "s3cret", "PYTHONPATH": ""}
    ) as running:
        with pytest.raises(openai.AuthenticationError):
            running.client("s3cre").models.list()
        assert [httpx.get(f"{running.url[:-3]}/{name}").status_code for name in ("health", "metrics")] == [
            200,
            401,
        ]
        ask = running.client("s3cret").completions.create
        stream = ask(model="bot", prompt="", stream=True, extra_body=ENDLESS)
        for child in psutil.Process(running.process.pid).children():
            child.kill()
        with pytest.raises(openai.APIError, match="has ended"):
            list(stream)
        stream = ask(
            model="bot",
            prompt="",
            stream=True,
            stream_options={"include_usage": True},
            extra_body=ENDLESS | {"max_tokens": 500},
        )
        running.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 500 and running.process.wait(30) == 0

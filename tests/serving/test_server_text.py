"""How the server cuts text, and reads and writes tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.artifacts.server.chat import Chat
from ovbench.artifacts.server.protocol import ChatRequest
from ovbench.artifacts.server.text import Cutter, Detokenizer
from ovbench.system.child import call_in_child

LETTERS = st.text("ab", min_size=1, max_size=4)
TEMPLATE = (
    "{%% for t in tools or [] %%}{{ t.function.name }};{%% endfor %%}{%% for m in messages %%}<{{ m.role }}>"
    "{{ m.content }}{%% for c in m.tool_calls or [] %%}%s{%% endfor %%}<end>{%% endfor %%}"
)


@given(st.lists(LETTERS, max_size=8), st.lists(LETTERS, max_size=3))
def test_a_cutter_gives_the_text_before_the_mark_that_ends_first(pieces, marks):
    cutter, text = Cutter(marks), "".join(pieces)
    ends = [(text.index(mark) + len(mark), text.index(mark)) for mark in marks if mark in text]
    passed = "".join(map(cutter.add, pieces)) + cutter.add("", is_last=True)
    assert passed == text[: min(ends)[1] if ends else None] and passed + cutter.held == text


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"), max_size=12))
def test_characters_come_whole_from_their_bytes(text):
    pieces = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace"), b"go")
    assert [piece for byte in text.encode() if (piece := pieces.add([byte]))] == list(text)


def read_back(folder, template):
    import openvino_genai as genai

    tokenizer = genai.Tokenizer(folder)
    tokenizer.set_chat_template(template)
    chat, call = Chat(tokenizer), {"function": {"name": "get_time", "arguments": '{"city": "Oslo }"}'}}
    asked = {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": None, "tool_calls": [call] * 2},
        ],
        "tools": [{"type": "function", "function": {"name": "get_time"}}],
    }
    answer = chat.prompt(ChatRequest.parse(json.dumps(asked).encode())).partition("<assistant>")[2]
    return chat.knows_tools, chat.form.trigger, [found["function"] for found in chat.form.calls_in(answer)]


@pytest.mark.parametrize(
    ("call", "is_own", "trigger"),
    [
        (
            '<call>\n{"name": "{{ c.function.name }}", '
            '"arguments": {{ c.function.arguments | tojson }}}\n</call>',
            True,
            "<call>",
        ),
        (
            '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
            True,
            '{"name": "',
        ),
        ("[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", True, "[CALL]"),
        ("<f={{ c.function.name }}>{{ c.function.arguments.city }}</f>", False, "<tool_call>"),
    ],
)
def test_calls_are_read_as_the_template_writes_them(exported, call, is_own, trigger):
    found = call_in_child(read_back, exported / "bot", TEMPLATE % call)
    assert found == (is_own, trigger, [{"name": "get_time", "arguments": '{"city": "Oslo }"}'}] * 2)

import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.engines.serving.requests import Reading, requests_for
from ovbench.engines.serving.traffic import Ask
from ovbench.system.child import call_in_child
from ovbench.text.prompts import load_prompts
from tests import tiny
from tests.results.factory import rendered

QUICK = {"workload": "serve", "context": 20, "new_tokens": 5, "seconds": 0, "kernel": "stock"}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
TEMPLATE += "{{ '<assistant>' if add_generation_prompt }}"


@pytest.fixture
def here(copy, monkeypatch):
    monkeypatch.chdir(copy.root)
    return copy


def test_loads_give_paired_rows_with_scripts_a_page_and_a_gate(here):
    rows = ovbench.run(here.model, recipe="fp32,w8a8", users=3, rate=50, slo="ttft=60s", price=0.36, **QUICK)
    assert [(row["variant"], row["users"], row["rate"]) for row in rows] == [
        (name, *load) for name in ("fp32", "w8a8") for load in ((3, None), (None, 50))
    ]
    for row in rows:
        assert (row["engine"], row["phase"], row["slo_met"], row["failed_requests"]) == (
            "genai",
            "serve",
            True,
            0,
        )
        assert (row["prompt_tokens"], row["output_tokens"], row["preempted_requests"]) == (20, 5, 0)
        assert (
            row["ttft_ms"] <= row["ttft_p99_ms"]
            and row["paired"]
            and row["speedup_low"]
            and row["peak_rss_mb"]
        )
        assert row["cost_per_million_tokens"] == pytest.approx(100 / row["tokens_per_s"])
        assert "fewer than 100 requests" in row["notes"] and row["prefix_caching"] is False
    assert rows[2]["speedup"] == pytest.approx(rows[2]["tokens_per_s"] / rows[0]["tokens_per_s"])
    assert rows[0]["requests"] == rows[2]["requests"] == 18
    done = subprocess.run([rows[2]["script"]], capture_output=True, text=True, check=True)
    shown = re.search(r"([\d.]+) tokens/s, stored ([\d.]+)", done.stderr).groups()
    expected = [json.loads(done.stdout)["tokens_per_s"], rows[2]["tokens_per_s"]]
    assert list(map(float, shown)) == pytest.approx(expected, abs=0.06) and "ERROR" not in done.stderr
    page = rendered("html", rows)
    assert "The time to the first token" in page and "the latency objective (SLO)" in page
    assert "serve, 3 users" in tiny.cli("compare", "results", "results", cwd=here.root).stdout


def test_a_search_gives_a_capacity_or_the_reason_for_none(here):
    (row,) = ovbench.run(here.model / "fp32", users="AUTO", slo="tpot=0.001ms", requests=2, **QUICK)
    assert (row["users"], row["capacity"], row["slo_met"]) == (1, 0, False)
    assert "one user breaks the SLO: a later token took" in row["notes"]
    rows = ovbench.run(
        here.model / "fp32", users="auto", slo="ttft=600s", batched_tokens=3, requests=2, **QUICK
    )
    assert [(row["users"], row["capacity"], row["capacity_broken_at"]) for row in rows] == [
        (1, 3, None),
        (3, 3, None),
    ]
    assert len({row["script"] for row in rows}) == 2 and all(Path(row["script"]).exists() for row in rows)
    assert "serves at least 3 users" in rendered("html", rows)


def test_a_small_cache_preempts_or_drops_and_too_large_a_load_is_refused(here, monkeypatch):
    variant, block = here.model / "fp32", 32 * 2 * 2 * 48 * 2 / 1e9
    lengths = QUICK | {"context": 30, "new_tokens": 20, "requests": 6}
    (row,) = ovbench.run(variant, users=3, cache_size=3.5 * block, **lengths)
    assert row["preempted_requests"] and not row["failed_requests"] and "were preempted" in row["notes"]
    (row,) = ovbench.run(variant, users=1, cache_size=1.5 * block, **lengths)
    assert row["status"] == "failed" and "does not fit the cache" in row["reason"]
    monkeypatch.setattr("ovbench.engines.base.available_memory", lambda: 400_000_000)
    (row,) = ovbench.run(variant, users=4096, **lengths)
    assert row["status"] == "skipped" and "a cache for 4,096 users" in row["reason"] and not row["script"]


@pytest.mark.parametrize(
    ("name", "kernel", "form"),
    [("fp32", "stock", None), ("w8a8", "packed", None), ("w8a8", "stock", "convolution")],
)
def test_batched_requests_get_the_tokens_of_the_graph_alone(here, name, kernel, form):
    graphs = GraphSet.open(Variant.open(here.model / name), kernel, form, here.root)
    xml, prompts = graphs.graph("stateful").xml, tiny.some_tokens(3, 20)
    for prompt, found in zip(
        prompts, call_in_child(generate_together, xml, graphs.library, prompts), strict=True
    ):
        logits = tiny.openvino_logits(xml, tiny.np.array([[*prompt, *found]]), 20, graphs.library)[0, 19:-1]
        assert (logits.max(axis=1) - logits[range(4), found] < 0.1 * logits.std()).all()


def generate_together(xml, library, prompts):
    from ovbench.engines.genai.pipeline import Pipeline

    # Passes of 16 tokens split the prompts, and mix them with decoding.
    server = Pipeline(
        xml, library, {}, {"INFERENCE_PRECISION_HINT": "f32"}, max_num_batched_tokens=16, max_num_seqs=4
    )
    for index, prompt in enumerate(prompts):
        server.add(index, Ask(prompt.tolist(), 4))
    while server._pipeline.has_non_finished_requests():
        server._pipeline.step()
    return [handle.read_all()[0].generated_ids for handle in server._handles.values()]


def test_a_files_chats_are_served_with_their_template_and_their_answers_lengths(here):
    from transformers import AutoTokenizer

    (here.model / "fp32/chat_template.jinja").write_text(TEMPLATE)
    chats = [
        [("human", "kato"), ("gpt", "mi ren sul")],
        [("human", "op"), ("gpt", "vi"), ("human", "no")],
        [("human", "ar " * 200), ("gpt", "le du du ka to")],
    ]
    records = [{"conversations": [{"from": role, "value": text} for role, text in chat]} for chat in chats]
    Path("chats.json").write_text(json.dumps(records))
    (row,) = ovbench.run(
        here.model / "fp32", workload="serve", users=1, prompts="chats.json", requests=3, seconds=0
    )
    assert (row["context"], row["new_tokens"]) == (None, None) and row["prompts"].startswith("chats.json (")
    assert all(words in row["notes"] for words in ("model's chat template", "median length", "(1) were cut"))
    tokenizer = AutoTokenizer.from_pretrained(here.checkpoint)
    asks = requests_for(
        here.model / "fp32", None, load_prompts("chats.json"), Reading(None, "auto", False, False)
    ).turns
    asked = {tokenizer.decode(ask.prompt): ask.new_tokens for ask in asks}
    assert asked["<user>kato<assistant>"] == len(tokenizer("mi ren sul").input_ids)
    assert "<user>op<assistant>vi<user>no<assistant>" in asked
    assert max(len(ask.prompt) + ask.new_tokens for ask in asks) == tiny.LIMIT
    assert row["output_tokens"] == pytest.approx(sum(asked.values()) / 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffone, too\r\n\r\n two \r\n"),
        ("a.jsonl", '{"prompt": "one, too", "id": "x y"}\n{"prompt": "two"}\n'),
        ("a.jsonl", '"one, too"\n"two"'),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "one, too"}]}\n'
            '{"messages": [{"role": "User", "content": "two"}]}',
        ),
        ("a.csv", 'id, Prompt\n1, "one, too"\n2, two\n'),
    ],
)
def test_prompts_read_alike_in_every_form(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    prompts = load_prompts(str(tmp_path / name)).prompts
    assert [(asked.identity(), answer) for asked, answer in prompts] == [
        ([("user", "one, too")], ""),
        ([("user", "two")], ""),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--users 4", "--users is for --workload serve"),
        ("--workload serve --users 0", "from 1 to 4,096, or auto"),
        ("--workload serve --slo fast", "ttft=2s,tpot=200ms"),
        ("--workload serve --rate -1", "--rate -1"),
        ("--workload serve --prompts none.txt", "none.txt"),
        ("--workload serve --think-time long", "such as 20s"),
        ("--target-users 200 --users 4", "needs the capacity"),
        ("--workload serve --think-time 2s --rate 1", "no users"),
        ("--workload serve --batch 4", "Use --users"),
        ("--workload serve --context 127", "past the limit"),
        ("--workload serve --price much", "--price much"),
    ],
)
def test_a_bad_load_is_refused_before_anything_runs(built, tmp_path, flags, words):
    assert words in tiny.cli("run", built.model / "fp32", *flags.split(), cwd=tmp_path, expect=2).stderr
    assert not list(tmp_path.glob("results/*"))


def test_a_sweep_serves_and_its_other_cases_keep_their_keys(toy):
    from ovbench.sweeping.plan import make_plan

    def keys():
        return {entry.key for entry in make_plan("sweep.yaml", {}, {"results": Path("results")}).entries}

    before = keys()
    tiny.edit(
        "sweep.yaml", "workloads: step", "workloads: [step, serve]\nusers: [1, 2]\nslo: ttft=9s\nrequests: 2"
    )
    assert before < keys()
    rows = ovbench.sweep("sweep.yaml")
    assert [(row["phase"], row["users"], row["slo"]) for row in rows] == [
        ("step", None, None),
        *(("serve", users, "ttft=9s") for users in (1, 2)),
    ]
    assert ovbench.sweep("sweep.yaml") == rows


def test_people_with_chats_give_the_machines_and_their_cost_and_the_export_their_cache(chat_model):
    asked = {"prompts": "chats.jsonl", "slo": "ttft=600s", "requests": 4, "seconds": 0, "price": 0.5}
    with mock.patch("ovbench.bench.workloads.serve.method.MOST_USERS", 3):
        rows = ovbench.run("models/m/fp32", target_users=200, **asked)
    row = rows[-1]
    assert (row["think_time"], row["prefix_caching"], row["capacity"]) == (
        20,
        True,
        3,
    ) and "turn by turn" in row["notes"]
    assert (row["machines"], row["machines_low"], row["cost_per_month"]) == (67, None, 67 * 365)
    assert "200 users with pauses of 20 s need at most 67 machines" in rendered("html", rows)
    settings = json.loads((ovbench.export("models/m/fp32") / "serving.json").read_text())
    assert settings["cache_tokens"] == row["cache_tokens"] > 0

import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench import InputError
from ovbench.artifacts.inputs import Pass
from ovbench.artifacts.ir import IR, Port
from ovbench.engines.benchmark_app.extra_args import split_flags
from ovbench.engines.benchmark_app.shapes import data_shape_entries, parse_template, step_group

PORTS = (
    Port("input_ids", "i64", (None, None)),
    Port("attention_mask", "i64", (None, None)),
    Port("past_key_values.0.key", "f32", (None, 32, None, 128)),
    Port("past_key_values.0.value", "f32", (None, 32, None, 128)),
)
GRAPH = IR(Path("model.xml"), PORTS, (), {})
PUBLISHED = (
    "input_ids[1,1],attention_mask[1,512],"
    "past_key_values.0.key[1,32,511,128],past_key_values.0.value[1,32,511,128]"
)


@pytest.mark.parametrize(
    "template", [None, "past_key_values.*.key[{batch}, 32, {past}, 128], input_ids[1,1]", PUBLISHED]
)
def test_step_is_one_token_after_the_rest_of_the_context(template):
    assert ",".join(data_shape_entries(step_group(GRAPH, 1, 512, template))) == PUBLISHED


def test_a_literal_template_sets_the_batch_and_context():
    assert step_group(GRAPH, 4, 64, PUBLISHED).forward == Pass(batch=1, tokens=1, past=511)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("past_key_value.*[1,32,1,128]", "no input matches"),
        ("past*[{batch},32,{pats},128]", "Did you mean '{past}'"),
        ("past*[1,16,{past},128]", r"is \[\?,32,\?,128\] in the IR"),
        ("past*[1,32,100,128]", r"context 512 need \[1, 32, 511, 128\]"),
        ("input_ids[1,1", "cannot be read"),
        ("input_ids[0,1]", "at least one token"),
    ],
)
def test_a_template_that_would_mislabel_the_row_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        step_group(GRAPH, 1, 512, template)


@given(
    st.lists(st.tuples(st.text("abc._*", min_size=1), st.lists(st.integers(0, 9999), min_size=1).map(tuple)))
)
def test_templates_round_trip(entries):
    assert (
        parse_template(", ".join(f"{name}{list(shape)}" for name, shape in entries), Pass(1, 1, 1)) == entries
    )


@given(
    st.lists(st.sampled_from(["input_ids", "*", "[", "]", ",", "1", "32", "{past}", " ", "\u00b2"])).map(
        "".join
    )
)
def test_any_template_gives_shapes_or_a_message(template):
    with contextlib.suppress(InputError):
        assert len(step_group(GRAPH, 1, 8, template).shapes) == len(PORTS)


def test_extra_flags_keep_their_values_and_may_not_change_the_case():
    assert split_flags(["-t", "3", "--api_type=sync", "-pc"]) == [
        ["-t", "3"],
        ["--api_type", "sync"],
        ["-pc"],
    ]
    with pytest.raises(InputError, match="use --batch"):
        split_flags(["--batch_size", "4"])

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from plait.agents.prompts import ask_for, parse
from plait.schemas import Mismatch, Schema


class Verdict(BaseModel):
    approve: bool
    why: str = ""


VERDICT = Schema(Verdict)
YES, NO = '{"approve": true}', '{"approve": false}'


@pytest.mark.parametrize(
    "text",
    [
        f"My decision: {YES} I hope that helps.",
        f"{YES}\n\nAs [1] and [2, 3] say, {{name}} is in [0, 10).",
        f"\ufeff{YES}",
        f"[Verdict] <answer>{YES}</answer>",
        f"```python\nprint(x[0])\n```\n```JSON\r\n{YES}\r\n```",
        f"Here:\n```json\n{YES}",
        f'The form is {{"approve": true|false}}, so: {YES}',
        f"The schema is {json.dumps(VERDICT.json)}. So {YES}, again: {YES}",
        f'<think>Perhaps {NO}, or {{"appr</think>{YES}',
        '{"approve": true, "why": null}',
    ],
)
def test_answer_is_found_wherever_it_stands(text):
    assert parse(text, VERDICT) == {"approve": True, "why": ""}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"Either {YES} or {NO}.", "several"),
        (f"For example:\n```json\n{NO}\n```\nMine: {YES}", "several"),
        (f'Not {NO} but {{"approve": tr', "never closed"),
        (f'Not {NO} but {{"approve": true,}}', "not valid JSON"),
        (f'Not {NO} but {{"approve": "perhaps"}}', "approve"),
        (f'{{"earlier": {NO}, "approve": tr', "never closed"),
        (f"{{'earlier': {NO}}}", "not valid JSON"),
        (f'So: {{"earlier": {NO}}}', "approve: Field required"),
        (f"So: [{YES}, {YES}", "never closed"),
        (f'{YES}, "why": "not really"}}', "brackets"),
        (f"<think>Perhaps {YES}", "not valid JSON"),
        ('{"approve": null}', "approve"),
        ("I approve.", "not valid JSON"),
    ],
)
def test_answer_in_doubt_is_refused(text, reason):
    with pytest.raises(Mismatch, match=reason):
        parse(text, VERDICT)


def test_lists_and_scalars_are_told_from_prose():
    numbers = Schema(list[int])
    assert parse("By [1], the primes are [2, 3, 5].", numbers) == [2, 3, 5]
    assert parse("None found: []", numbers) == []
    assert parse("Of 3 ways, I count:\n42\n", Schema(int)) == parse("```42```", Schema(int)) == 42
    assert parse(f"```json\n{YES}\n```\nSee [1, 2].", Schema({})) == {"approve": True}
    with pytest.raises(Mismatch):
        parse("As [1] says, I can't.", numbers)


def test_reply_that_the_token_limit_ended_counts_only_if_it_is_all_one_closed_value():
    assert parse(YES, VERDICT, truncated=True)["approve"]
    for text, schema in (f"One might say {NO}, but", VERDICT), ("12", Schema(int)):
        with pytest.raises(Mismatch, match="cut off"):
            parse(text, schema, truncated=True)


WORDS = st.text('a "\\{}[]`\n:,', max_size=6)
OBJECTS = st.dictionaries(
    WORDS,
    st.recursive(
        WORDS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=5
    ),
    min_size=1,
)


@given(OBJECTS, st.sampled_from(["%s", "Sure. %s", "```json\n%s\n```", "It's:\n%s\nDone."]), st.data())
def test_any_object_is_found_whole_and_no_start_of_it_is_taken(value, frame, data):
    schema, text = Schema({"type": "object"}), json.dumps(value, indent=data.draw(st.sampled_from([None, 1])))
    assert parse(frame % text, schema) == value
    with pytest.raises(Mismatch):
        parse(frame.partition("%s")[0] + text[: data.draw(st.integers(0, len(text) - 1))], schema)


def test_null_for_an_optional_property_of_a_json_schema_means_left_out():
    item = {"properties": {"a": {"type": "integer"}, "b": {"type": ["integer", "null"]}}}
    assert parse('[{"a": null, "b": null}]', Schema({"items": item})) == [{"b": None}]


def test_schema_is_shown_in_its_own_script():
    assert "是否批准" in ask_for(Schema({"description": "是否批准"}))

import itertools
import json
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from plait.errors import ToolError
from plait.tools.results import to_response
from plait.types import Content, Part

PNG = b"\x89PNG\r\n\x1a\n" + bytes(5000)
IMAGE = Part.from_bytes(PNG, "image/png")
NOTE = "[attachment 1: image/png]"


class Report(BaseModel):
    day: date
    chart: Any
    secret: Any = Field(None, exclude=True)


@dataclass
class Page:
    pictures: list


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_json_is_told_as_it_is(value):
    assert to_response(value) == (value if isinstance(value, dict) else {"result": value}, [])


@pytest.mark.parametrize(
    ("result", "told"),
    [
        (IMAGE, {"result": NOTE}),
        (IMAGE.inline_data, {"result": NOTE}),
        (PNG, {"result": NOTE}),
        (Content(parts=[Part(text="Look:"), IMAGE]), {"result": ["Look:", NOTE]}),
        ({"pages": [{"scan": IMAGE}]}, {"pages": [{"scan": NOTE}]}),
        (Page([IMAGE]), {"pictures": [NOTE]}),
        (Report(day=date(2026, 1, 2), chart=IMAGE, secret=IMAGE), {"day": "2026-01-02", "chart": NOTE}),
    ],
    ids=range(7),
)
def test_image_is_taken_out_wherever_it_is(result, told):
    assert to_response(result) == (told, [IMAGE])


def test_part_of_google_genai_is_a_file_too():
    from google.genai import types

    assert to_response(types.Part.from_bytes(data=PNG, mime_type="image/png")) == ({"result": NOTE}, [IMAGE])


def test_numpy_values_become_plain():
    result = {
        numpy.int64(1): numpy.arange(4).reshape(2, 2),
        "all": [numpy.True_, numpy.float32(0.5), numpy.longdouble(2), numpy.datetime64("2026-01-02", "ns")],
        "in": Report(day=date(2026, 1, 2), chart=numpy.int8(3)),
    }
    assert json.loads(json.dumps(to_response(result)[0])) == {
        "1": [[0, 1], [2, 3]],
        "all": [True, 0.5, 2.0, "2026-01-02T00:00:00"],
        "in": {"day": "2026-01-02", "chart": 3},
    }


def test_generator_is_consumed_and_its_error_is_raised():
    assert to_response({"a": (n * n for n in range(3)), "b": {"k": 1}.keys()})[0] == {
        "a": [0, 1, 4],
        "b": ["k"],
    }
    with pytest.raises(ZeroDivisionError):
        to_response(1 // n for n in (1, 0))


def test_result_that_has_no_end_or_is_no_data_is_refused():
    cycle = []
    cycle.append(cycle)
    for result, reason in [
        (itertools.count(), "100,000 items"),
        (itertools.repeat("x" * 2**20), "characters"),
        (cycle, "contains itself"),
        ({"a": object()}, "type object"),
    ]:
        with pytest.raises(ToolError, match=f"The tool ran, but .*{reason}"):
            to_response(result)

from itertools import pairwise

import httpx2
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.models.sse import EventParser

LINE_ENDS = ["\n", "\n\n", "\r", "\r\n"]
TOKENS = ["data: ", "data:", "data", "event: error", "id: 1", ":", " ", "{}", "é\u2028", *LINE_ENDS]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TOKENS), max_size=25), st.data())
def test_events_are_those_of_the_http_clients_parser_however_the_stream_is_cut(tokens, data):
    # The client would take a return at the very end for two line ends.
    body = "".join([*tokens, ":"]).encode()
    request, headers = httpx2.Request("GET", "http://localhost"), {"content-type": "text/event-stream"}
    source = httpx2.EventSource(httpx2.Response(200, headers=headers, content=body, request=request))
    expected = [(event.event, event.data) for event in source]

    cuts, parser = sorted({0, len(body), *data.draw(st.sets(st.integers(0, len(body))))}), EventParser()
    events = [event for start, end in pairwise(cuts) for event in parser.feed(body[start:end])]
    found = [(name.decode() or "message", text.decode()) for name, text in events]
    # An event that has only an id says nothing.
    assert [it for it in found if it != ("message", "")] == [it for it in expected if it != ("message", "")]


def test_first_event_survives_a_byte_order_mark_wherever_the_stream_is_cut():
    body = "data: one\n\n".encode("utf-8-sig")
    for cut in range(len(body)):
        parser = EventParser()
        assert parser.feed(body[:cut]) + parser.feed(body[cut:]) == [(b"", b"one")]

"""Requests and pages have limits, and odd text breaks no reply."""

import json
import os

import pytest

from plait.events import new_id
from plait.graph import interrupt
from tests.server.harness import S, assert_refused, echo, thread
from tests.support.graphs import chain

FILE_NAME = os.fsdecode(b"caf\xe9.csv")


async def test_message_of_too_many_parts_is_refused(serve):
    client = await serve(chain(echo))
    assert_refused(await client.say({"parts": [{"text": "a"}] * 5001}), 422, "invalid", "at most 5000")
    response = await client.post("/v1/users/u/ag-ui", json=thread([{"type": "text", "text": "a"}] * 5001))
    assert_refused(response, 422, "invalid", "at most 5,000 parts")
    assert (await client.say({"parts": [{"text": "a"}] * 5000})).json()["status"] == "completed"


async def test_too_many_answers_or_keys_are_refused(serve):
    client, many = await serve(chain(echo)), {str(number): {} for number in range(5001)}
    assert_refused(await client.post(f"{S}/runs", json={"answers": many}), 422, "invalid", "at most 5000")
    assert_refused(await client.post(f"{S}/runs", json=many), 422, "invalid", "has 5,001 keys")
    resume = [{"interruptId": id, "status": "resolved"} for id in many]
    response = await client.post("/v1/users/u/ag-ui", json=thread("hi", resume=resume))
    assert_refused(response, 422, "invalid", "at most 5,000 entries")


@pytest.mark.parametrize("path", [f"{S}/runs", f"{S}/fork", "/v1/users/u/ag-ui", "/v1/memory/entries"])
async def test_body_of_too_many_values_is_refused_before_it_is_validated(serve, path):
    response = await (await serve(chain(echo))).post(path, json={"context": [[1] * 1000] * 100})
    assert_refused(response, 413, "too_large", "100,000 JSON values")


async def test_commas_in_a_text_are_no_values_and_a_higher_limit_of_bytes_allows_more(serve):
    client = await serve(chain(echo), max_body_bytes=8 * 2**20)
    assert (await client.say("," * 300_000)).status_code == 200
    assert_refused(await client.say([1] * 150_000), 422, "invalid", "message")


async def test_pages_of_large_steps_and_events_are_short_and_lose_nothing(serve):
    async def write(state):
        return {"node_responses": {"write": new_id() * 70_000}}

    client = await serve(chain(write))
    for _ in range(5):
        await client.say()

    pages = [await client.read(f"{S}/history", limit=100)]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(await client.read(f"{S}/history", limit=100, cursor=cursor))
    assert [[step["number"] for step in page["items"]] for page in pages] == [
        [10, 9, 8],
        [7, 6, 5],
        [4, 3, 2],
        [1],
    ]

    first = (await client.read(f"{S}/events", limit=1000))["items"]
    rest = (await client.read(f"{S}/events", limit=1000, after=first[-1]["seq"]))["items"]
    assert (len(first), [event["seq"] for event in first + rest]) == (11, list(range(1, 21)))


async def test_lone_surrogates_are_sent_as_replacement_characters(serve):
    async def say(state, writer):
        writer.write_text(FILE_NAME)
        return {"last_response": FILE_NAME, "node_responses": {FILE_NAME: FILE_NAME}}

    async def fail(state):
        if state["user_input"] == "ask":
            interrupt({"title": FILE_NAME, FILE_NAME: 1})
        if state["user_input"] == "fail":
            raise ValueError(FILE_NAME)

    client = await serve(chain(say, fail))
    for message in "done", "fail", "ask":
        at = f"/v1/users/u/sessions/{message}"
        replies = [
            (await client.say(message, at)).json(),
            (await client.streamed("POST", f"{at}2/runs", json={"message": message}))[-1].data,
            (
                await client.streamed(
                    "POST", "/v1/users/u/ag-ui", json=thread(message, threadId=f"{message}3")
                )
            ),
            *[await client.read(path) for path in (at, f"{at}/events", f"{at}/history")],
        ]
        for reply in replies:
            text = json.dumps(reply)
            assert ("caf\\ufffd.csv" in text, "\\udce9" in text) == (True, False), (message, text)
    for path in "/v1/sessions", "/v1/approvals":
        assert "caf\\ufffd.csv" in json.dumps(await client.read(path))

from plait.agents import LlmAgent
from plait.evals import Recording
from plait.testing import ScriptedModel
from tests.server.harness import S, assert_refused


async def test_operator_gets_a_model_calls_whole_request_and_the_recording(serve, tmp_path):
    client = await serve(LlmAgent("desk", model=ScriptedModel(["One.", "Two."]), instruction="Count."))
    await client.say("first")
    await client.say("second")
    events = (await client.read(f"{S}/events"))["items"]
    calls = [event for event in events if event.get("execution", {}).get("kind") == "model"]
    start = [event["seq"] for event in calls if event["execution"]["phase"] == "start"][-1]
    request = await client.read(f"{S}/requests/{start}")
    assert [content["parts"][0]["text"] for content in request["contents"]] == ["first", "One.", "second"]
    assert "Count." in request["instruction"]
    assert_refused(await client.get(f"{S}/requests/1"), 422, "invalid", "no request for event 1")

    (file := tmp_path / "recording.json").write_bytes((await client.get(f"{S}/recording")).content)
    recording = Recording.load(file)
    assert (len(recording), recording.session_id, recording.skipped) == (2, "s", {})
    for path in "recording", "requests/1":
        assert_refused(await client.get(f"{S}x/{path}"), 404, "not_found", "'sx'")

from plait.agents import LlmAgent
from plait.events import Event
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.server.harness import S


async def test_each_event_over_http_parses_as_the_event_that_is_stored(serve):
    def pay():
        """Pay."""

    model = ScriptedModel([tool_call("pay"), "Paid."])
    client = await serve(LlmAgent("desk", model=model, tools=[FunctionTool(pay, require_approval=True)]))
    photo = {"inline_data": {"data": "+/+/iVBO", "mime_type": "image/png"}}
    [interrupt] = (await client.say({"parts": [photo]})).json()["interrupts"]
    await client.answer(interrupt["id"], {"status": "approved"})
    items = (await client.read(f"{S}/events"))["items"]
    assert {item["execution"]["kind"] for item in items if "execution" in item} == {"node", "model", "tool"}
    stored = await client.runner.session_service.get_events(app_name="app", user_id="u", session_id="s")
    for item, event in zip(items, stored, strict=True):
        # Values of the state stay plain JSON.
        assert Event.model_validate(item).model_copy(update={"actions": event.actions}) == event

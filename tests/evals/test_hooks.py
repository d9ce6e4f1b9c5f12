from dataclasses import replace

import pytest

from plait.errors import Blocked, ModelError
from plait.evals import replay
from plait.middleware import Middleware
from plait.models import LlmResponse
from plait.testing import tool_call
from plait.types import as_content
from tests.evals.desks import desk, never, recording_of
from tests.support.graphs import App


class Signing(Middleware):
    """Notes how far each hook gets."""

    def __init__(self, signature="Sign as Ann.", look_up=never):
        self.signature, self.look_up, self.seen = signature, look_up, []

    async def on_input(self, ctx, message):
        self.seen.append("input")
        return as_content(f"{message.get_text()}!")

    async def on_model(self, ctx, request, call):
        tier = await ctx.once("tier", self.look_up)
        self.seen.append("before")
        response = await call(replace(request, instruction=f"{self.signature} {tier}"))
        self.seen.append("after")
        return response

    async def on_output(self, ctx, text):
        self.seen.append("output")
        return f"{text} Ann"


async def test_hooks_run_as_far_as_their_call_and_a_changed_one_is_a_difference(tmp_path):
    await (app := App(desk(["Hello."]), middleware=[Signing(look_up=lambda: "gold")])).run()
    recording = await recording_of(app, tmp_path)
    report = await replay(desk(), recording, middleware=[hook := Signing()])
    assert (report.ok, report.results[0].text, hook.seen) == (True, "Hello. Ann", ["before"])
    changed = await replay(desk(), recording, middleware=[Signing("Sign as Bob.")])
    assert "+instruction: Sign as Bob. gold" in changed.divergence.diff


async def test_reply_that_a_hook_gave_is_the_recorded_one_and_passes_no_hook_again(tmp_path):
    class Canned(Signing):
        async def on_model(self, ctx, request, call):
            return LlmResponse(content=as_content("Closed.", "model"))

    await (app := App(desk(), middleware=[Canned()])).run()
    recording = await recording_of(app, tmp_path)
    report = await replay(desk(), recording, middleware=[hook := Canned()])
    assert (report.ok, report.results[0].text, hook.seen) == (True, "Closed. Ann", [])
    assert "stopped short of this request" in (await replay(desk(), recording)).divergence.what


async def test_hook_that_calls_twice_replays_to_its_last_reply(tmp_path):
    class Again(Middleware):
        async def on_model(self, ctx, request, call):
            try:
                return await call(request)
            except ModelError:
                return await call(replace(request, instruction="Be brief."))

    await (app := App(desk([ModelError("Too long."), "Hi."]), middleware=[Again()])).run()
    report = await replay(desk(), await recording_of(app, tmp_path), middleware=[Again()])
    assert (report.ok, report.results[0].text) == (True, "Hi."), str(report)


class Guard(Middleware):
    def __init__(self, most, blocks):
        self.most, self.blocks = most, blocks

    async def on_tool(self, ctx, tool_call, call):
        if tool_call.args["euros"] <= self.most:
            return await call(tool_call)
        if self.blocks:
            raise Blocked("Too much.")
        return "Too much."


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(("recorded", "replayed"), [(50, 100), (100, 50)])
async def test_guard_that_decides_otherwise_is_found_at_its_call(tmp_path, blocks, recorded, replayed):
    agent = desk([tool_call("refund", euros=90), "Done."], str, require_approval=False)
    await (app := App(agent, middleware=[Guard(recorded, blocks)])).run()
    recording, agent = await recording_of(app, tmp_path), desk(require_approval=False)
    assert (await replay(agent, recording, middleware=[Guard(recorded, blocks)])).ok
    report = await replay(agent, recording, middleware=[Guard(replayed, blocks)])
    assert report.divergence.path.endswith("/#0.0")


async def test_blocked_input_replays_as_blocked_and_alone_is_no_match(tmp_path):
    class Door(Middleware):
        async def on_input(self, ctx, message):
            if message.get_text() == "Rude.":
                raise Blocked("No.")
            return message

    await (app := App(desk(["Hello."]), middleware=[Door()])).run("Rude.")
    assert not (await replay(desk(), await recording_of(app, tmp_path))).ok
    await app.run("Kind.")
    report = await replay(desk(), await recording_of(app, tmp_path))
    assert (report.ok, [result.text for result in report.results]) == (True, ["No.", "Hello."])

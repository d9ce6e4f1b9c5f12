"""A2A, through its SDK's client."""

import asyncio

import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import get_message_text, new_data_part
from a2a.utils import errors

from plait.agents import LlmAgent
from plait.errors import Blocked
from plait.graph import State, StateGraph, interrupt
from plait.middleware import Middleware
from plait.server.a2a import tasks
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel
from tests.server import scenario
from tests.server.harness import Client, Gate, S, as_user, by_header, echo, payouts, refunds
from tests.server.protocols import (
    A2A,
    CARD,
    RPC_HEADERS,
    a2a_client,
    answer_of,
    gathered,
    get,
    questions,
    request,
    rpc,
    send,
    state,
)
from tests.support.graphs import chain, side_by_side
from tests.support.waiting import until

ANSWERING = {"a2a": True, "agents_may_answer": True}


class NoBetting(Middleware):
    async def on_input(self, ctx, message):
        if "casino" in message.get_text():
            raise Blocked("Not here.")
        return message


async def test_a_run_streams_pauses_survives_a_kill_and_pays_once(tmp_path):
    headers = {"Authorization": f"Bearer {scenario.TOKEN}"}

    async def ask(url):
        async with a2a_client(url, headers) as client:
            task, said = await gathered(client.send_message(request("Pay.")))
        assert questions(task)[0]["payload"] == {"question": scenario.QUESTION}
        return "".join(said), task

    async def reply(url, task):
        async with a2a_client(url, headers) as client:
            assert (await get(client, task)).status == task.status
            approval = request(scenario.APPROVAL, task=task)
            # As a client does that never saw the reply.
            for _ in range(2):
                done, _ = await gathered(client.send_message(approval))
            assert done.id == task.id
            return answer_of(done)

    await scenario.survives_a_kill(tmp_path, ask, reply, **ANSWERING)


async def test_the_card_describes_the_agent_and_how_to_sign_in(serve):
    agent = LlmAgent("clerk", description="Answers about orders.", model=ScriptedModel(["Hello."]))
    http = await serve(agent, **ANSWERING, token="t")
    signed = {"Authorization": "Bearer t"}
    card = parse_agent_card((await http.get(CARD, headers=signed)).json())
    assert (card.name, card.skills[0].description) == ("clerk", "Answers about orders.")
    assert card.capabilities.streaming
    assert card.security_schemes["token"].http_auth_security_scheme.scheme == "Bearer"
    async with a2a_client(http.base_url, signed, user="a/b?c#ü") as client:
        task, said = await gathered(client.send_message(request("hi")))
    assert (answer_of(task), "".join(said)) == ("Hello.", "Hello.")
    [session] = await http.runner.session_service.list_sessions()
    assert (session.user_id, session.id) == ("a/b?c#ü", task.context_id)


async def test_a_client_finds_the_card_at_the_well_known_address_before_it_signs_in(serve):
    http = await serve(chain(echo), a2a=True, token="t", identify=by_header)
    card = parse_agent_card(await http.read("/.well-known/agent-card.json"))
    assert card.security_schemes["token"].http_auth_security_scheme.scheme == "Bearer"
    unsigned = await http.post(card.supported_interfaces[0].url, json=sending(), headers=RPC_HEADERS)
    assert (unsigned.status_code, unsigned.json()["error"]["code"]) == (401, -32600)
    for user in "ada", None:
        async with Client(http.base_url, headers={"Authorization": "Bearer t"} | as_user(user)) as signed:
            client = await create_client(str(http.base_url), ClientConfig(httpx_client=signed))
            assert not (await client.list_tasks(types.ListTasksRequest())).tasks
            assert answer_of(await send(client, "hi")) == "You said hi"
    assert {each.user_id for each in await http.runner.session_service.list_sessions()} == {"ada", "a2a"}
    proxied = await http.get("/.well-known/agent-card.json", headers={"X-Forwarded-Proto": "https"})
    assert proxied.json()["url"] == f"https://127.0.0.1:{http.base_url.port}/v1/a2a"


async def test_an_answer_reads_no_more_events_as_its_task_grows(serve, monkeypatch):
    monkeypatch.setattr(tasks, "_RECENT", 8)

    async def chat(state):
        while interrupt("And?")["value"] != "bye":
            pass
        return {"last_response": "Bye."}

    class Counting(InMemorySessionService):
        read = 0

        async def get_events(self, **options):
            events = await super().get_events(**options)
            self.read += len(events)
            return events

    service, costs = Counting(), []
    async with a2a_client((await serve(chain(chat), service, **ANSWERING)).base_url) as client:
        task = await send(client, "hi")
        for _ in range(20):
            service.read = 0
            await send(client, "more", task=task)
            costs.append(service.read)
        assert 0 < costs[-1] <= costs[5] + 5
        await send(client, "bye", task=task)
        done = await get(client, task)
        await send(client, "hi again", context_id=task.context_id)
        assert await get(client, task) == done
    assert (answer_of(done), get_message_text(done.history[0])) == ("Bye.", "hi")
    assert done.history[-1].parts[0].data.struct_value["value"] == "bye"


async def test_text_that_is_no_json_number_passes_no_limit_of_a_schema(serve):
    schema = {"type": "object", "properties": {"euros": {"type": "number", "maximum": 50}}}

    async def ask(state):
        return {"last_response": str(interrupt("How much?", response_schema=schema)["euros"])}

    async with a2a_client((await serve(chain(ask), **ANSWERING)).base_url) as client:
        task = await send(client, "hi")
        for text in "NaN", '{"euros": NaN}', "-Infinity":
            with pytest.raises(errors.InvalidParamsError):
                await send(client, text, task=task)
        assert answer_of(await send(client, "49.5", task=task)) == "49.5"


async def test_a_client_of_version_0_3_gets_through_a_pause(serve):
    http = await serve(refunds(), **ANSWERING)
    card = parse_agent_card(await http.read(CARD))
    del card.supported_interfaces[0]
    async with Client(http.base_url) as old:
        client = await create_client(card, ClientConfig(httpx_client=old))
        task = await send(client, "hi")
        assert answer_of(await send(client, {"ok": True}, task=task)) == "Refunded 40."


@pytest.mark.parametrize("streaming", [True, False])
async def test_each_turn_of_a_context_is_a_task_that_keeps_its_result(serve, streaming):
    http = await serve(chain(echo), **ANSWERING)
    async with a2a_client(http.base_url, streaming=streaming) as client:
        first = await send(client, "one", message_id="reused")
        second = await send(client, "two", context_id=first.context_id, message_id="reused")
        assert (answer_of(first), answer_of(second)) == ("You said one", "You said two")
        assert [await get(client, first), await get(client, second)] == [first, second]
        assert list(map(get_message_text, first.history)) == ["one"]
        with pytest.raises(errors.UnsupportedOperationError, match="waits for no answer"):
            await send(client, "more", task=first)
        await http.delete(f"/v1/users/u/sessions/{first.context_id}")
        await send(client, "anew", context_id=first.context_id)
        for id in first.id, "nonsense", "1.a.\n", f"1.a.{'x' * 500}", f"{10**30}.a.s":
            with pytest.raises(errors.TaskNotFoundError):
                await client.get_task(types.GetTaskRequest(id=id))


async def test_a_message_that_is_sent_again_runs_once(serve):
    gate = Gate()
    gate.opened.set()
    http = await serve(gate.graph, **ANSWERING)
    async with a2a_client(http.base_url) as client:
        first, again = [await send(client, "hi", message_id="m") for _ in range(2)]
    assert (again, gate.calls) == (first, ["first", "wait"])


async def test_a_task_is_followed_on_another_server_after_its_own_has_stopped(serve):
    gate, service = Gate(), InMemorySessionService()
    http = await serve(gate.graph, service, **ANSWERING)
    async with a2a_client(http.base_url) as client:
        stream = client.send_message(request("hi"))
        task = (await anext(stream)).task
        await gate.reached.wait()
        await http.api.state.plait.drain()
        with pytest.raises(errors.InternalError, match="is saved"):
            await anext(update async for update in stream if update.HasField("artifact_update"))
    async with a2a_client((await serve(gate.graph, service, **ANSWERING)).base_url) as client:
        stream = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
        assert state((await anext(stream)).task) == "working"
        gate.opened.set()
        *_, artifact, end = [update async for update in stream]
        assert artifact.artifact_update.artifact.parts[0].text == "You said hi"
        assert state(end.status_update) == "completed"
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await anext(client.subscribe(types.SubscribeToTaskRequest(id=task.id)))


async def test_a_running_task_is_cancelled_and_an_old_one_cancels_nothing(serve):
    gate = Gate()
    http = await serve(gate.graph, **ANSWERING)
    gate.opened.set()
    async with a2a_client(http.base_url) as client:
        old = await send(client, "hi", context_id="s")
        gate.opened.clear()
        stream = client.send_message(request("again", context_id="s"))
        task = (await anext(stream)).task
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=old.id))
        with pytest.raises(errors.UnsupportedOperationError, match=task.id):
            await send(client, "meanwhile", context_id="s")
        assert state(await get(client, task)) == "working"
        for _ in range(2):
            assert state(await client.cancel_task(types.CancelTaskRequest(id=task.id))) == "canceled"
        assert state([update async for update in stream][-1].status_update) == "canceled"


async def test_a_paused_task_that_is_cancelled_or_replaced_takes_no_answer(serve):
    http = await serve(refunds(paid := []), **ANSWERING)
    async with a2a_client(http.base_url) as client:
        cancelled = await send(client, "hi", context_id="s")
        await client.cancel_task(types.CancelTaskRequest(id=cancelled.id))
        replaced = await send(client, "hi", context_id="s")
        await http.say(abandon=True)
        for task in cancelled, replaced:
            assert state(await get(client, task)) == "canceled"
            with pytest.raises(errors.UnsupportedOperationError):
                await send(client, {"ok": True}, task=task)
    assert paid == []


async def test_text_answers_an_interrupt_and_a_misfit_leaves_it_open(serve):
    async def confirm(state):
        verdict = interrupt({"question": "Pay?", "euros": 40}, response_schema=scenario.Verdict)
        return {"last_response": f"{verdict.ok}"}

    async with a2a_client((await serve(chain(confirm), **ANSWERING)).base_url) as client:
        task = await send(client, "hi")
        assert get_message_text(task.status.message).startswith('Pay?\n{"euros": 40}\nAnswer with JSON')
        for parts in (
            ["perhaps"],
            [{"ok": []}],
            [new_data_part([True])],
            ["yes", "no"],
            [types.Part(raw=b"x")],
        ):
            with pytest.raises(errors.InvalidParamsError):
                await send(client, *parts, task=task)
        with pytest.raises(errors.InvalidParamsError, match="is in the context"):
            await send(client, "yes", task=task, context_id="another")
        assert answer_of(await send(client, "yes", task=task)) == "True"


async def test_parallel_interrupts_are_answered_by_id_and_whole_numbers_stay_whole(serve):
    heard = {}

    async def left(state):
        heard["left"] = interrupt("Left?")

    async def right(state):
        heard["right"] = interrupt("Right?")

    def naming(question, data):
        part = new_data_part(data)
        part.metadata["interrupt_id"] = question["id"]
        return part

    graph = side_by_side(StateGraph(State).add_node("left", left).add_node("right", right), "left", "right")
    async with a2a_client((await serve(graph, **ANSWERING)).base_url) as client:
        task = await send(client, "hi")
        one, other = sorted(questions(task), key=lambda question: question["node_id"])
        with pytest.raises(errors.InvalidParamsError, match="interrupt_id"):
            await send(client, {"n": 1}, task=task)
        with pytest.raises(errors.InvalidParamsError, match="exactly"):
            await send(client, naming(one, {"n": 2**53 + 1}), task=task)
        assert questions(await send(client, naming(one, {"n": [3, 0.5, True]}), task=task)) == [other]
        with pytest.raises(errors.InvalidParamsError, match="no open interrupt"):
            await send(client, naming(one, {"n": 2}), task=task)
        assert state(await send(client, naming(other, {}), task=task)) == "completed"
    assert (repr(heard["left"]), heard["right"]) == ("{'n': [3, 0.5, True]}", {})


async def test_an_answer_that_names_its_interrupt_is_taken_while_another_branch_runs(serve):
    opened, heard = asyncio.Event(), []

    async def ask(state):
        verdict = interrupt("Sure?")
        await opened.wait()
        heard.append(verdict["value"])

    graph = side_by_side(StateGraph(State).add_node("left", ask).add_node("right", ask), "left", "right")
    http = await serve(graph, **ANSWERING)
    async with a2a_client(http.base_url, streaming=False, polling=True) as client:
        task = await send(client, "hi", context_id="s")
        await http.reaches("paused")
        one, other = (each["id"] for each in questions(await get(client, task)))
        await send(client, types.Part(text="first", metadata={"interrupt_id": one}), task=task)
        with pytest.raises(errors.InvalidParamsError, match="interrupt_id"):
            await send(client, "first", task=task)
        await send(client, types.Part(text="second", metadata={"interrupt_id": other}), task=task)
        opened.set()
        await http.reaches("completed")
    assert heard == ["first", "second"]


async def test_data_and_files_reach_the_model(serve):
    model = ScriptedModel(["Seen."])
    async with a2a_client((await serve(LlmAgent("clerk", model=model), **ANSWERING)).base_url) as client:
        with pytest.raises(errors.ContentTypeNotSupportedError):
            await send(client, types.Part(raw=b"?"))
        photo, link = (
            types.Part(raw=b"\x89PNG", filename="a.png"),
            types.Part(url="https://example.com/a.pdf"),
        )
        await send(client, {"order": 3}, photo, link)
    data, photo, link = model.requests[0].contents[0].parts
    assert (data.text, photo.inline_data.data) == ('{"order": 3}', b"\x89PNG")
    assert (photo.inline_data.mime_type, link.file_data.mime_type) == ("image/png", "application/pdf")


async def test_a_failure_and_a_block_end_their_tasks_with_the_reason(serve):
    async def fragile(state):
        if state["user_input"] == "break":
            raise RuntimeError("No stock.")
        return {"last_response": interrupt("Sure?")["value"]}

    http = await serve(chain(fragile), runner_options={"middleware": [NoBetting()]}, **ANSWERING)
    async with a2a_client(http.base_url) as client:
        failed, paused, blocked = [
            await send(client, text, context_id="s") for text in ("break", "hi", "casino")
        ]
        assert (state(failed), state(blocked)) == ("failed", "rejected")
        assert "No stock." in get_message_text(failed.status.message)
        assert get_message_text(blocked.status.message) == "Not here."
        assert [await get(client, task) for task in (failed, paused, blocked)] == [failed, paused, blocked]
        assert answer_of(await send(client, "yes", task=paused)) == "yes"
        listed = await client.list_tasks(types.ListTasksRequest())
    assert list(map(state, listed.tasks)) == ["rejected", "completed", "failed"]


async def test_a_task_that_waits_for_a_signal_works_until_that_comes(serve):
    http = await serve(payouts(), **ANSWERING)
    async with a2a_client(http.base_url) as client:
        running = asyncio.create_task(gathered(client.send_message(request("bank", context_id="s"))))
        await http.reaches("waiting")
        [task] = (await client.list_tasks(types.ListTasksRequest())).tasks
        assert (state(task), task.status.message.parts[1].data.struct_value["waits"][0]["signal"]) == (
            "working",
            "paid",
        )
        await http.post(f"{S}/signals/paid", json={"ok": True})
        assert answer_of((await running)[0]) == "bank: ok=True"


async def test_a_client_may_poll_or_leave_and_the_run_goes_on(serve):
    gate = Gate()
    http = await serve(gate.graph, **ANSWERING)
    backend = http.api.state.plait
    async with a2a_client(http.base_url, streaming=False, polling=True) as client:
        task = await send(client, "hi")
        assert state(task) == "working"
        await until(lambda: backend.followers == 0)
    for streaming in True, False:
        async with a2a_client(http.base_url, streaming=streaming) as client:
            gate.reached.clear()
            waiting = asyncio.create_task(send(client, "hi"))
            await gate.reached.wait()
            waiting.cancel()
            await until(lambda: backend.followers == 0)
    gate.opened.set()
    for session in await http.runner.session_service.list_sessions():
        await http.reaches("completed", f"/v1/users/u/sessions/{session.id}")


@pytest.mark.parametrize("events_per_read", [1, 3, 50])
async def test_tasks_are_listed_in_pages_and_filtered(serve, monkeypatch, events_per_read):
    monkeypatch.setattr(tasks, "_PAGE", events_per_read)

    async def pages(**filters):
        found, token = [], ""
        while True:
            page = await client.list_tasks(types.ListTasksRequest(page_size=2, page_token=token, **filters))
            assert len(page.tasks) <= 2
            found += [task.id for task in page.tasks]
            if not (token := page.next_page_token):
                return found

    async with a2a_client((await serve(payouts(), **ANSWERING)).base_url) as client:
        sent = [("a", "x"), ("a", "y"), ("a", "ask"), ("b", "x"), ("c", "x"), ("c", "y")]
        ids = [(await send(client, text, context_id=context)).id for context, text in sent]
        assert await pages() == ids[::-1]
        assert await pages(context_id="a") == ids[2::-1]
        assert await pages(context_id="none") == []
        assert await pages(status="TASK_STATE_INPUT_REQUIRED") == [ids[2]]
        assert await pages(status_timestamp_after={"seconds": 2**33}) == []


def sending(**fields):
    return rpc(
        "SendMessage", message={"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]} | fields
    )


async def test_a_malformed_request_gets_the_protocols_error_and_stores_nothing(serve):
    http = await serve(chain(echo), **ANSWERING)
    push = sending()
    push["params"]["configuration"] = {"taskPushNotificationConfig": {"url": str(http.base_url)}}
    for body, code in [
        (None, -32700),
        ({}, -32600),
        ([sending()], -32600),
        (rpc("Dance"), -32601),
        (rpc("SendMessage"), -32602),
        (rpc("SendStreamingMessage", message=3), -32602),
        (sending(parts=[]), -32602),
        (sending(parts=[{}]), -32602),
        (sending(parts=[{"text": "x"}] * 5001), -32602),
        (sending(parts=[{"data": {"n": 10**400}}]), -32602),
        (sending(role="ROLE_AGENT"), -32602),
        (sending(contextId="x" * 500), -32602),
        (sending(taskId="gone"), -32001),
        (rpc("ListTasks", pageToken="ü"), -32602),
        (rpc("ListTasks", pageToken="WzFd"), -32602),
        (rpc("ListTasks", pageSize=0), -32602),
        (push, -32003),
        (rpc("ListTaskPushNotificationConfigs", taskId="t"), -32003),
    ]:
        reply = (await http.post(A2A, json=body, headers=RPC_HEADERS)).json()
        assert reply["error"]["code"] == code, (str(body)[:200], reply)
    assert not await http.runner.session_service.list_sessions()


async def test_a_payload_that_protobuf_cannot_hold_still_reaches_the_client_as_text(serve):
    payloads = {"huge": {"n": 10**400}, "deep": {}}
    for _ in range(55):
        payloads["deep"] = {"in": payloads["deep"]}

    async def ask(state):
        return {"last_response": interrupt(payloads[state["user_input"]])["value"]}

    async with a2a_client((await serve(chain(ask), **ANSWERING)).base_url) as client:
        for name, shown in ("huge", "0" * 400), ("deep", '{"in": ' * 55):
            task = await send(client, name)
            assert shown in get_message_text(task.status.message)
            assert answer_of(await send(client, "fine", task=task)) == "fine"

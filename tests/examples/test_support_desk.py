"""The desk's branches, with a scripted model and the real shop. Starting that is slow, so tests share it."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import pytest_asyncio

from examples.support_desk import agent
from plait.errors import ResumeError, RunFailed
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from tests.support.model_server import Http, ModelServer

DEMO = Path(agent.__file__).with_name("demo.py")
REFUND_TIME = "A refund reaches your card within five working days of its approval."

in_shared_loop = pytest.mark.asyncio(loop_scope="module")


class Desk:
    def __init__(self, database):
        self.database = database
        self.model = ScriptedModel(self._reply)
        self.memory = MemoryStore(":memory:", embedder=None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHOP_DB", str(database))
            self.runner = Runner("shop", agent.build_desk(self.model), InMemorySessionService(), self.memory)

    async def say(self, message, category, user="ann", session=None, quote=None, look_up=None):
        """`quote` and `look_up` take the place of the advisor's and the clerk's good replies."""
        self._script = category, quote, look_up
        return await self.runner.run(message, user_id=user, session_id=session)

    async def decide(self, paused, status):
        decision = answer({paused.interrupts[0].id: {"status": status}})
        return await self.runner.run(decision, user_id="ann", session_id=paused.session_id)

    def sql(self, statement):
        with closing(sqlite3.connect(self.database, isolation_level=None)) as db:
            known = db.execute("SELECT 1 FROM sqlite_master").fetchone()
            return [row[0] for row in db.execute(statement)] if known else []

    def refunded(self):
        return self.sql("SELECT number FROM refunds")

    def _reply(self, request):
        category, quote, look_up = self._script
        last = request.contents[-1]
        if request.output_schema:
            return {"category": category}
        if not request.tools:
            return quote or re.search(r"Text: (.*?\.)", last.get_text())[1]
        if last.get_function_responses():
            return "That order cost a million dollars."
        return look_up or tool_call("find_order", number=int(re.search(r"\d{4}", last.get_text())[0]))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def open_desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("shop") / "shop.db")
    async with desk.memory, desk.runner:
        yield desk


@pytest_asyncio.fixture(loop_scope="module")
async def desk(open_desk):
    open_desk.sql("DELETE FROM refunds")
    open_desk.model.requests.clear()
    await open_desk.memory.erase_user("ann")
    return open_desk


@in_shared_loop
async def test_refund_is_paid_after_approval_and_never_again(desk):
    paused = await desk.say("The kettle of order 1042 is broken.", "refund")
    payload = paused.interrupts[0].payload
    assert payload["title"] == "Refund order 1042 (kettle, $49.00)?"
    assert payload["options"] == ["approved", "rejected"]
    with pytest.raises(ResumeError):
        await desk.decide(paused, "maybe")
    assert desk.refunded() == []

    done = await desk.decide(paused, "approved")
    assert done.text.startswith("We have refunded order 1042 (kettle, $49.00).\n")
    assert done.text.endswith('or not what you wanted." [refunds.md, line 3]')
    again = await desk.say("Refund order 1042.", "refund")
    assert "because it is already refunded" in again.text
    assert desk.refunded() == [1042]
    assert {tool.name for request in desk.model.requests for tool in request.tools} == {"find_order"}


@in_shared_loop
async def test_two_approvals_of_one_order_pay_once(desk):
    first, second = [await desk.say("Refund order 1044.", "refund") for _ in range(2)]
    assert (await desk.decide(first, "approved")).text.startswith("We have refunded")
    assert (await desk.decide(second, "approved")).text.startswith("We had already refunded")


@in_shared_loop
async def test_rejection_pays_nothing_and_is_shown_to_the_next_approver(desk):
    done = await desk.decide(await desk.say("Refund order 1044.", "refund"), "rejected")
    assert done.text == "We are sorry: a refund of order 1044 (toaster, $65.00) was not approved."
    assert desk.refunded() == []
    [question] = (await desk.say("Refund order 1044!", "refund")).interrupts
    assert "A refund of order 1044 (toaster, $65.00) was rejected." in question.payload["findings"]


@in_shared_loop
@pytest.mark.parametrize(
    ("message", "category", "start"),
    [
        ("Where is order 1043?", "order_status", "Your order 1043 (desk lamp, $32.50) is on its way."),
        ("Refund order 1043.", "refund", "We can't refund order 1043 (desk lamp, $32.50), because it is on"),
        ("Refund order 9999.", "refund", "We have no order 9999."),
        ("I want my money back.", "refund", "If this is about an order, please write again with its number."),
        ("Do you ship to Canada?", "general_question", 'From our help pages: "We ship to the United States'),
        ("Hello!", "general_question", "Our help pages don't cover that."),
    ],
)
async def test_other_messages_are_answered_with_no_pause(desk, message, category, start):
    assert (await desk.say(message, category)).text.startswith(start)


@in_shared_loop
async def test_second_conversation_recalls_the_order_for_that_customer_alone(desk):
    await desk.say("Where is order 1042?", "order_status")
    later = await desk.say("Refund my order.", "refund")
    assert later.text.startswith(
        "Earlier you asked about order 1042 (kettle, $49.00). It is delivered. For a refund, please ask again"
    )
    stranger = await desk.say("Where is my order?", "order_status", user="bob")
    assert "1042" not in stranger.text


@in_shared_loop
async def test_each_agent_has_private_notes_and_shared_findings(desk):
    await desk.say("When does order 1043 arrive?", "order_status")
    for name in ("clerk", "advisor"):
        seen = (await desk.memory.for_agent(name, "ann").list())["items"]
        assert {(entry["author"], entry["namespace"]) for entry in seen} == {
            (name, f"agent-runtime:{name}"),
            ("clerk", "shared"),
            ("advisor", "shared"),
        }


@in_shared_loop
async def test_turn_keeps_nothing_from_the_one_before(desk):
    first = await desk.say("When does order 1043 arrive?", "order_status")
    second = await desk.say("Hello!", "general_question", session=first.session_id)
    assert second.text.startswith("Our help pages don't cover that.")


@in_shared_loop
@pytest.mark.parametrize("quote", ["It takes a minute.", "A refund reaches your card"])
async def test_invented_or_clipped_quote_gives_way_to_the_page(desk, quote):
    result = await desk.say("How long does a refund take?", "general_question", quote=quote)
    assert result.text == f'From our help pages: "{REFUND_TIME}" [refunds.md, line 7]'


@in_shared_loop
@pytest.mark.parametrize("look_up", [tool_call("find_order", number=1044), "It was delivered."])
async def test_order_that_the_model_invents_is_not_refunded(desk, look_up):
    result = await desk.say("Refund order 1043.", "refund", look_up=look_up)
    assert result.text.startswith("If this is about an order")


@in_shared_loop
async def test_model_that_tries_to_pay_fails_the_run(desk):
    with pytest.raises(RunFailed, match="no tool 'refund'"):
        await desk.say(
            "Refund order 1042.", "refund", look_up=tool_call("refund", number=1042, idempotency_key="k")
        )
    assert desk.refunded() == []


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


# The command line, in a process that can import neither a model's runtime nor an SDK, nor start a server.
WITHOUT_MODELS = """
import sys
sys.modules |= dict.fromkeys(["xllamacpp", "gguf", "huggingface_hub", "fastembed", "openai", "anthropic"])
sys.executable = "/no/python"
from plait.cli import main
main()
"""


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("chat_model_files", "embedding_model_files")
def test_demo_runs_on_the_real_local_model_and_leaves_no_files_and_replays_without_it(
    tmp_path, tmp_path_factory
):
    recording = tmp_path_factory.mktemp("kept") / "first.json"
    demo = run_python(DEMO, recording)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "only for trying Plait out" in demo.stdout
    assert "We have refunded order 1042 (kettle, $49.00)." in demo.stdout
    assert "Earlier you asked about order 1042 (kettle, $49.00). It is already refunded." in demo.stdout
    assert f'"{REFUND_TIME}" [refunds.md, line 7]' in demo.stdout
    remembered = demo.stdout.partition("== 4.")[2]
    assert "The customer's kettle is order 1042." in remembered
    assert "The customer was shown the help page" in remembered
    assert "I quoted" not in remembered
    replayed = run_python("-c", WITHOUT_MODELS, "replay", agent.__file__, recording)
    assert (replayed.returncode, replayed.stdout) == (0, f"{recording}\nTurns that match: 1.\n"), (
        replayed.stderr
    )
    assert list(tmp_path.iterdir()) == []


def test_demo_stops_at_a_step_that_fails(monkeypatch):
    with ModelServer(default=Http(401)) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        demo = run_python(DEMO)
    assert demo.returncode == 1
    assert "The demo stopped" in demo.stderr
    assert "== 2." not in demo.stdout

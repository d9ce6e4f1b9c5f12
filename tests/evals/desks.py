"""A small agent and its recordings, for the tests of replays."""

from plait.agents import LlmAgent
from plait.evals import Recording
from plait.testing import ScriptedModel
from plait.tools import FunctionTool
from tests.support.graphs import IDS

KEY = {"app_name": "app", **IDS}


def never(*_):
    raise AssertionError("A replay called out.")


def desk(replies=never, pay=never, instruction="Be kind.", **options):
    """`options` are those of its tool, which needs approval unless they say otherwise."""

    async def refund(euros: int):
        return pay(euros)

    tools = [FunctionTool(refund, **{"require_approval": True} | options)]
    return LlmAgent("desk", model=ScriptedModel(replies), instruction=instruction, tools=tools)


async def recording_of(app, tmp_path):
    (await Recording.of(app.service, **KEY)).save(tmp_path / "r.json")
    return Recording.load(tmp_path / "r.json")
